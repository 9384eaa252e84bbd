"""Each Triton kernel is compared with its reference before its first use on a card, and the verdict is kept on disk."""

import hashlib
import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from colofast.files import cache_folder, read_versioned_json, staged, write_versioned_json
from colofast.ops import probes
from colofast.ops.replay import record

Work = Callable[..., Any]
FORMAT = "colofast kernel check", 1
_LEAST_BOUND = 5e-3  # of the relative error; TF32 products stay under it
_ROUNDINGS = 4  # a kernel may err by this many times what plain PyTorch does, or the dtype's step
_DIFFERS = "differs from its reference"
_warned: set[str] = set()
_faults: dict[Path, str] = {}  # this process's verdicts


def is_enabled() -> bool:
    return os.environ.get("COLOFAST_VERIFY") != "0" and os.environ.get("COLOFAST_NULL_GPU") != "1"


def passes(
    name: str, described: Sequence[Any], device: torch.device, works: Callable[..., tuple[Work, Work]]
) -> bool | None:
    """Whether the kernel may serve calls like the one `described`. If not, a warning says why.

    It is None where there is no verdict yet and a graph is being captured.
    `works(*arguments)` gives the kernel's function and the reference's.
    """
    autocast, trains = _autocast(device), torch.is_grad_enabled()
    key = repr([name, autocast, trains, probes.kind_of(described)])
    path = _folder(device) / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    fault = _faults[path] if path in _faults else _recorded(path)
    if fault is None and device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return None
    if fault is None:
        # A new thread has none of the caller's state: no checkpoint's hooks, dispatch mode, stream or inference mode.
        with ThreadPoolExecutor(1) as pool:
            fault, is_lasting = pool.submit(_find_fault, described, device, works, autocast, trains).result()
        if is_lasting:
            _record(path, fault)
    _faults[path] = fault
    if fault:
        # A missing compiler stops every kernel with the same words, and needs saying only once.
        is_wrong = fault.startswith(_DIFFERS)
        others = "" if is_wrong else " The same goes for any other kernel that fails in this way."
        message = f"PyTorch serves {name} in place of its kernel, which {fault.rstrip('.')}.{others}"
        _warn(name if is_wrong else fault, f"{message} Verdicts are kept in {path.parent}")
    return not fault


def cannot_run(error: Exception) -> str:
    """What to say of a kernel whose compiling or launch raised `error`."""
    lines = str(error).strip().splitlines() or [""]
    return f"cannot run here: {type(error).__name__}: {lines[0]}"


def _autocast(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def _warn(cause: str, message: str) -> None:
    if cause not in _warned:
        _warned.add(cause)
        warnings.warn(f"colofast: {message}", stacklevel=2)


@cache
def _software() -> str:
    package = Path(__file__).resolve().parents[1]
    sources = sorted([*package.glob("kernels/*.py"), *package.glob("ops/*.py")])
    versions = f"{torch.__version__} {import_module('triton').__version__}"
    return hashlib.sha256(b"".join([versions.encode(), *map(Path.read_bytes, sources)])).hexdigest()


def _folder(device: torch.device) -> Path:
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    return cache_folder() / "checks" / hashlib.sha256(f"{card} {_software()}".encode()).hexdigest()[:16]


def _recorded(path: Path) -> str | None:
    """The fault, "" for none, or None if there is no verdict."""
    if not os.path.exists(path):  # noqa: PTH110, Path.exists raises in a folder that cannot be read
        return None
    try:
        return str(read_versioned_json(path, *FORMAT)["fault"])
    except (ValueError, KeyError):
        _warn("damaged", f"a record in {path.parent} is damaged, so that kernel is checked again")
        return None


def _record(path: Path, fault: str) -> None:
    """A file for each verdict, renamed into place, so that processes need no lock."""
    try:
        with staged(path, overwrite=True) as temporary:
            write_versioned_json(temporary, *FORMAT, {"fault": fault})
    except OSError as error:
        _warn("unwritable", f"cannot write in {path.parent} ({error.strerror}), so each run checks its kernels again")


def _find_fault(
    described: Sequence[Any],
    device: torch.device,
    works: Callable[..., tuple[Work, Work]],
    autocast: torch.dtype | None,
    trains: bool,
) -> tuple[str, bool]:
    """What is wrong, and whether that will last. A compiler that is missing may be installed tomorrow."""
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.autograd.set_multithreading_enabled(False),  # the caller may be autograd's own thread
        torch.set_grad_enabled(trains),
    ):
        kernel, reference = works(*probes.draw(described, device))
        exact = _results(reference, [_widened(x) for x in probes.draw(described, device)], None)
        plain = _results(reference, probes.draw(described, device), autocast)
        try:
            first = _results(kernel, probes.draw(described, device), autocast)
            later = _results(partial(_replayed, kernel, described), probes.draw(described, device), autocast)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers and drivers raise anything
            return cannot_run(error), isinstance(error, torch.AcceleratorError)
    for found, usual, right in zip(first + later, plain * 2, exact * 2, strict=True):
        step = torch.finfo(usual.dtype).eps if usual.is_floating_point() else 0.0
        bound = max(_ROUNDINGS * max(_error(usual, right), step), _LEAST_BOUND)
        if not (difference := _error(found, right) if found.shape == right.shape else 1.0) <= bound:
            return f"{_DIFFERS} by {difference:.0%}", True
    return "", True


def _replayed(kernel: Work, described: Sequence[Any], *arguments: Any) -> Any:
    """As the calls after the second are served, which launch in another way."""
    others = probes.draw(described, arguments[0].device)
    if not any(isinstance(x, Tensor) and x.requires_grad for x in others):
        return record(kernel, others)[1](*arguments)
    _results(kernel, others, _autocast(others[0].device))  # each kernel's operator records itself
    return kernel(*arguments)


def _widened(x: Any) -> Any:
    is_real = isinstance(x, Tensor) and x.is_floating_point()
    return x.detach().float().requires_grad_(x.requires_grad) if is_real else x


def _results(work: Work, arguments: list[Any], autocast: torch.dtype | None) -> list[Tensor]:
    """The outputs and the gradients, on the host."""
    with torch.autocast(arguments[0].device.type, autocast, enabled=autocast is not None):
        outputs = tree_leaves(work(*arguments))
    leaves = [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]
    if tracked := [y for y in outputs if y.requires_grad]:
        generator = torch.Generator().manual_seed(1)
        grads = [torch.randn(y.shape, generator=generator, device="cpu").to(y) for y in tracked]
        outputs += torch.autograd.grad(tracked, leaves, grads, materialize_grads=True)
    return [y.detach().cpu() for y in outputs]


def _error(found: Tensor, right: Tensor) -> float:
    # The floor is for a gradient that is zero but for rounding, as a norm makes that of the bias before it.
    scale = max(float(right.float().norm()), 1e-2 * right.numel() ** 0.5, 1e-9)
    return float((found.float() - right.float()).norm()) / scale

"""`compare`: what patching does to the results, the time and the memory of one model on given inputs."""

import copy
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch.utils._pytree import tree_map

from colofast.patching.apply import swap_layers, unpatch
from colofast.patching.report import PatchReport, printable

_TIMING_SECONDS = 0.5  # for each of the four timings, within the bounds below
_FEWEST_RUNS, _MOST_RUNS = 3, 30


@dataclass(frozen=True)
class Measurement:
    """One mode, plain against patched.

    Attributes:
        error: The norm of the difference over the norm of the plain model's values, across all outputs.
        gradient_error: The same across all gradients, or None where there is no backward pass.
        plain_ms: The median of 3 to 30 calls after a warm-up, host time included.
        patched_ms: The same for the patched model.
        plain_peak_mib: Peak tensor memory above what was held before the call.
        patched_peak_mib: The same for the patched model. The C++ kernels' own scratch space is not counted.
    """

    error: float
    gradient_error: float | None
    plain_ms: float
    patched_ms: float
    plain_peak_mib: float
    patched_peak_mib: float

    @property
    def speedup(self) -> float:
        return self.plain_ms / self.patched_ms


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`; print it for a table. `train` is None where `train_skipped` says why."""

    report: PatchReport
    device: torch.device
    forward: Measurement
    train: Measurement | None
    train_skipped: str | None

    def __repr__(self) -> str:
        rows = [("", "error", "grad error", "plain ms", "patched ms", "speed-up", "plain MiB", "patched MiB")]
        for mode, row in (("forward", self.forward), ("train", self.train)):
            if row is not None:
                errors = f"{row.error:.1e}", "-" if row.gradient_error is None else f"{row.gradient_error:.1e}"
                times = f"{row.plain_ms:.2f}", f"{row.patched_ms:.2f}", f"{row.speedup:.2f}x"
                rows.append((mode, *errors, *times, f"{row.plain_peak_mib:.1f}", f"{row.patched_peak_mib:.1f}"))
        table = [f"{mode:<8}" + "".join(f"{cell:>13}" for cell in cells) for mode, *cells in rows]
        skipped = [printable(f"Training was not compared: {self.train_skipped}")] if self.train_skipped else []
        return "\n".join(
            [str(self.report), f"Measured on {self.device}; MiB is the peak held in tensors:", *table, *skipped]
        )


@dataclass(frozen=True)
class _Run:
    outputs: list[Tensor]
    gradients: list[Tensor]
    ms: float
    peak_mib: float


def compare(model: nn.Module, /, *inputs: Any, **keyword_inputs: Any) -> Comparison:
    """Runs a model plain and patched: first in evaluation, then in training with a backward pass.

    All runs draw the same random numbers. They use copies of the weights, the buffers and the inputs, so there must be
    room for a second set of weights. The model, its gradients and torch's random state are left as they were. The
    model's hooks do fire, and CUDA's peak-memory counter is reset. Wrap the call in `torch.autocast` to compare under
    mixed precision.

    Args:
        model: A module, which may be patched or compiled. For a pipeline, pass the model inside it, such as
            `pipe.transformer`.
        *inputs: The model's arguments.
        **keyword_inputs: Its keyword arguments.

    Returns:
        The error, time and memory in each mode. Print it for a table.

    Example:
        ```python
        result = colofast.compare(vae.decoder, torch.randn(1, 4, 32, 32))
        print(result.forward.error, result.forward.speedup)
        ```
    """
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"compare takes a torch.nn.Module, got {type(model).__name__}; for a pipeline, pass the model inside it"
        )
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module  # or these backward passes would wait for the other processes
    tensors = [*model.parameters(), *model.buffers(), *_tensors((inputs, keyword_inputs))]
    if any(nn.parameter.is_lazy(tensor) for tensor in tensors):
        raise ValueError("the model has lazy layers that are not initialised yet; call it once before comparing")
    devices = sorted({tensor.device for tensor in tensors if tensor.is_cuda}, key=str)
    if others := {tensor.device.type for tensor in tensors} - {"cpu", "cuda"}:
        raise ValueError(f"compare needs the model and inputs on 'cpu' or 'cuda', got {', '.join(sorted(others))}")

    def run(patched: bool, training: bool) -> _Run:
        with _borrowed(model), torch.random.fork_rng(devices):
            (swap_layers if patched else unpatch)(model)
            return _run(model.train(training), (inputs, keyword_inputs), devices)

    with torch.inference_mode(False):
        with _borrowed(model):
            report = swap_layers(model)
        forward = _measurement(run(False, False), run(True, False))
        train, skipped = None, None
        try:
            plain = run(False, True)
        except (RuntimeError, ValueError) as error:  # frozen, out of memory, a batch norm on one sample
            skipped = f"the plain model raised {type(error).__name__}: {error}"
        else:
            train = _measurement(plain, run(True, True))
    return Comparison(report, devices[0] if devices else torch.device("cpu"), forward, train, skipped)


@contextmanager
def _borrowed(model: nn.Module) -> Iterator[None]:
    """Gives `model` copies of its weights and buffers, then puts back those and every module's class and attributes.

    A deep copy of the model would not do: hooks and wrappers that close over its layers would reach the originals.
    """
    saved = [(module, type(module), dict(vars(module))) for module in model.modules()]
    copies: dict[int, Any] = {}  # shared, so that tied weights stay tied
    try:
        for module, _, _ in saved:  # not by `setattr`, which a wrapper such as torch.compile's hands to its model
            vars(module).update(
                _parameters=copy.deepcopy(module._parameters, copies), _buffers=tree_map(_copy, module._buffers)
            )
        yield
    finally:
        for module, cls, attributes in saved:
            object.__setattr__(module, "__class__", cls)
            vars(module).clear()
            vars(module).update(attributes)


def _copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone().requires_grad_(value.requires_grad)
    return value.clone_state() if isinstance(value, torch.Generator) else value


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
    elif dataclasses.is_dataclass(value):
        yield from _tensors([getattr(value, field.name) for field in dataclasses.fields(value)])


def _run(model: nn.Module, arguments: tuple[Any, Any], devices: list[torch.device]) -> _Run:
    """One call for the results, which also warms up; one for the memory; the rest for the time."""
    cotangents: list[Tensor] = []

    def prepared() -> tuple[Callable[[], list[Tensor]], list[Tensor]]:
        """The call, and the tensors that it gives gradients to. Copying and freeing stay out of the measurements."""
        args, kwargs = tree_map(_copy, arguments)
        model.zero_grad()

        def call() -> list[Tensor]:
            with torch.set_grad_enabled(model.training):
                outputs = list(_tensors(model(*args, **kwargs)))
            if model.training:
                _backward([output for output in outputs if output.requires_grad], cotangents)
            return outputs

        return call, [leaf for leaf in (*model.parameters(), *_tensors((args, kwargs))) if leaf.requires_grad]

    call, leaves = prepared()
    outputs = [output.detach().to("cpu", copy=True) for output in call()]
    if not outputs:
        raise ValueError("the model returned no tensors to compare; return a tensor, or a tuple or dict of them")
    gradients = [_gradient(leaf) for leaf in leaves] if model.training else []
    peak = _peak_bytes(prepared()[0], devices)
    seconds: list[float] = []
    while len(seconds) < _FEWEST_RUNS or (sum(seconds) < _TIMING_SECONDS and len(seconds) < _MOST_RUNS):
        seconds.append(_seconds(prepared()[0], devices))
    return _Run(outputs, gradients, 1e3 * statistics.median(seconds), peak / 2**20)


def _backward(outputs: list[Tensor], cotangents: list[Tensor]) -> None:
    """Backpropagates fixed random gradients, drawn into `cotangents` on the first call."""
    if not outputs:
        raise ValueError("no output requires a gradient")
    if not cotangents:
        generator = torch.Generator().manual_seed(0)
        cotangents += [torch.randn(output.shape, generator=generator, device="cpu").to(output) for output in outputs]
    torch.autograd.backward(outputs, cotangents)


def _gradient(leaf: Tensor) -> Tensor:
    return leaf.new_zeros((), device="cpu") if leaf.grad is None else leaf.grad.to_dense().cpu()


def _seconds(call: Callable[[], object], devices: list[torch.device]) -> float:
    def now() -> float:
        for device in devices:
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    call()
    return now() - start


def _peak_bytes(call: Callable[[], object], devices: list[torch.device]) -> int:
    if devices:
        for device in devices:
            torch.cuda.reset_peak_memory_stats(device)
        held = sum(map(torch.cuda.memory_allocated, devices))
        call()
        return sum(map(torch.cuda.max_memory_allocated, devices)) - held
    # torch keeps no peak for the CPU, so allocations are recorded. The newer profiler would log to the terminal.
    config = ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())  # memory only
    torch.autograd._enable_profiler_legacy(config)
    try:
        call()
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    events: list[Any] = [event for thread in threads for event in thread]
    events.sort(key=lambda event: event.start_us())
    return max(accumulate((event.cpu_memory_usage() for event in events), initial=0))


def _measurement(plain: _Run, patched: _Run) -> Measurement:
    error = _relative_error(patched.outputs, plain.outputs)
    gradient_error = _relative_error(patched.gradients, plain.gradients) if plain.gradients else None
    return Measurement(error, gradient_error, plain.ms, patched.ms, plain.peak_mib, patched.peak_mib)


def _relative_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    """Over all the tensors together. A NaN or an infinity counts as agreement only where both hold it."""
    difference = size = 0.0
    for ours, theirs in zip(actual, expected, strict=True):
        dtype = torch.promote_types(theirs.dtype, torch.float64)
        ours, theirs = ours.to(dtype), theirs.to(dtype)
        agree = (ours == theirs) | (ours.isnan() & theirs.isnan())
        difference += float(torch.where(agree, 0, ours - theirs).abs().square().sum())
        size += float(torch.where(theirs.isfinite(), theirs, 0).abs().square().sum())
    return (difference / (size or 1.0)) ** 0.5

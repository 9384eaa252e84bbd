"""Repeats a function's allocations and kernels on new tensors, without the Python and the views around them.

Those take several times as long as a launch. So the second call of each signature is recorded as it runs, and written
out as a flat function in which a view is only an offset from a pointer. Its text holds nothing but names and integers.
"""

import inspect
import sys
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from colofast.kernels.launch import recorder

MAX_STEPS = 24  # a longer function is a loop over large pieces of work
_ALIGNMENT = 16  # Triton compiles apart for pointers that are multiples of this
_aten = torch.ops.aten
_ALLOCATIONS = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}


class _Origin(NamedTuple):
    """An argument or a fresh tensor, as it was first seen."""

    name: str
    storage: int
    address: int
    layout: tuple[Any, ...]


def _layout(x: Tensor) -> tuple[Any, ...]:
    return tuple(x.shape), x.stride(), x.dtype


class _Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.is_whole = True  # False once something has happened that cannot be repeated
        self.constants: dict[str, Any] = {}
        self.steps: list[tuple[str, set[str]]] = []  # a line, and the tensors that it uses
        self.pointers: set[str] = set()  # the tensors that kernels read or write
        self.viewed: set[str] = set()  # and those that torch's operators do
        self.allocations: dict[str, _Origin] = {}
        self.stream: int | None = None  # the index of the GPU, once Triton has launched
        self._origins: dict[int, _Origin] = {}  # by identity, since arguments may share their memory
        self._used: set[str] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first use would take seconds to import it

    def follow(self, x: Tensor, name: str) -> _Origin:
        self._origins[x._cdata] = origin = _Origin(name, x.untyped_storage()._cdata, x.data_ptr(), _layout(x))
        return origin

    def origin(self, x: Tensor) -> _Origin | None:
        found = self._origins.get(x._cdata)
        return found if found and found.storage == x.untyped_storage()._cdata else None

    def constant(self, value: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def text(self, value: Any, tensor: Callable[[Tensor, _Origin], str]) -> str:
        """An expression for `value`, in which `tensor` writes each tensor."""
        if isinstance(value, Tensor):
            if (origin := self.origin(value)) is None or not value.numel():
                self.is_whole = False
                return "None"
            self._used.add(origin.name)
            return tensor(value, origin)
        if not (isinstance(value, list | tuple) and _tensors(value)):
            return repr(value) if value is None or type(value) in (int, bool) else self.constant(value)
        items = "".join(f"{self.text(item, tensor)}, " for item in value)
        return {list: f"[{items}]", tuple: f"({items})"}.get(type(value)) or f"{self.constant(type(value))}({items})"

    def view(self, x: Tensor, origin: _Origin) -> str:
        offset = (x.data_ptr() - origin.address) // x.itemsize
        self.viewed.add(origin.name)
        self.is_whole &= x.dtype == origin.layout[2]
        if not offset and _layout(x) == origin.layout:
            return origin.name
        return f"{origin.name}.as_strided({tuple(x.shape)}, {x.stride()}, {origin.name}.storage_offset() + {offset})"

    def pointer(self, x: Tensor, origin: _Origin) -> str:
        self.pointers.add(origin.name)
        return f"{origin.name}_at + {x.data_ptr() - origin.address}".removesuffix(" + 0")

    def strided_pointer(self, x: Tensor, origin: _Origin) -> str:
        """As `csrc/bindings/views.h` reads it."""
        self.pointers.add(origin.name)
        layout = array("q", (x.data_ptr() - origin.address, *x.shape, *x.stride())).tobytes()
        return f"({origin.name}_at, {self.constant(layout)})"

    def add(self, line: str, *made: str) -> None:
        self.steps.append((line, self._used | set(made)))
        self._used = set()
        self.is_whole &= len(self.steps) <= MAX_STEPS

    def on_triton(self, kernel: Any, compiled: Any, grid: tuple[int, ...], device: Any, given: dict[str, Any]) -> None:
        # The interpreter compiles nothing, and AMD's code depends on the size of each tensor's whole storage.
        if device.type != "cuda" or torch.version.hip or compiled is None:
            self.is_whole = False
            return
        parameters = inspect.signature(kernel.fn).parameters.values()
        arguments = "".join(f"{self.text(given.get(each.name, each.default), self.pointer)}, " for each in parameters)
        self.stream = device.index
        run, function, metadata = map(self.constant, (compiled.run, compiled.function, compiled.packed_metadata))
        self.constant(compiled)  # its code stays loaded for as long as it lives
        # As Triton's own launch, less the description and the two hooks that it makes for a profiler.
        blocks = ", ".join(map(str, (*grid, 1, 1)[:3]))
        self.add(f"{run}({blocks}, stream, {function}, {metadata}, None, None, None, {arguments})")

    def on_native(self, call: Callable[..., None], kernel: str, values: Sequence[Any]) -> None:
        self.add(f"{self.constant(call)}({self.constant(kernel)}, {self.text(list(values), self.strided_pointer)})")

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kwargs = function(*args, **(kwargs or {})), kwargs or {}
        if not self.is_whole:
            return result
        results = _tensors([result])
        aliased: Any = args and isinstance(args[0], Tensor) and self.origin(args[0])
        is_view = aliased and results and all(y.untyped_storage()._cdata == aliased.storage for y in results)
        if is_view and not function._schema.is_mutable:
            self._origins |= dict.fromkeys((y._cdata for y in results), aliased)
            return result
        name = f"t{len(self.steps)}"
        if function.overloadpacket in _ALLOCATIONS:
            self.allocations[name] = self.follow(result, name)
            self.add(f"{name} = allocate", name)
            return result
        # A number that is read back could steer the Python, and autocast would cast a second time.
        self.is_whole &= isinstance(result, Tensor) and not torch._C._is_any_autocast_enabled()
        self.is_whole &= not function.is_view and torch.Tag.inplace_view not in function.tags
        given = [self.text(x, self.view) for x in args] + [f"{k}={self.text(x, self.view)}" for k, x in kwargs.items()]
        call = f"{self.constant(function)}({', '.join(given)})"
        if function._schema.is_mutable or not self.is_whole:
            self.add(call)
        else:
            self.add(f"{name} = {call}", self.follow(result, name).name)
        return result


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    nested = (_tensors(x) if isinstance(x, list | tuple) else [x] if isinstance(x, Tensor) else [] for x in values)
    return [x for each in nested for x in each]


def record(work: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Any, Callable[..., Any]]:
    """`work(*arguments)`, and a function for later arguments of that signature: a quicker one, or else `work`.

    No gradient may be needed.
    """
    tape, given = _Tape(), _tensors(arguments)
    aliases = [x.detach() for x in given]  # an object for each, since the same tensor may be given twice
    inputs = [tape.follow(x, f"a{number}") for number, x in enumerate(aliases)]
    own = _with_tensors(list(arguments), iter(aliases))
    token = recorder.set(tape)
    try:
        with tape:
            result = work(*own)
    finally:
        recorder.reset(token)
    replay = _written_out(tape, _unpacking(own, tape), inputs, result, work, given[0].device)
    callers = dict(zip(map(id, aliases), given, strict=True))  # an argument that is handed back is the caller's own
    if type(result) is tuple:
        return tuple(callers.get(id(y), y) for y in result), replay
    return callers.get(id(result), result), replay


def _with_tensors(value: Any, tensors: Iterator[Tensor]) -> Any:
    if isinstance(value, list):
        return [_with_tensors(item, tensors) for item in value]
    return next(tensors) if isinstance(value, Tensor) else value


def _unpacking(value: Any, tape: _Tape) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_unpacking(item, tape) for item in value)}]"
    return origin.name if isinstance(value, Tensor) and (origin := tape.origin(value)) else "_"


def _is_profiled() -> bool:
    """Whether a tool such as Proton has hooked Triton's launches."""
    hook = sys.modules["triton"].knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))


def _written_out(
    tape: _Tape, unpacking: str, inputs: list[_Origin], result: Any, work: Callable[..., Any], device: torch.device
) -> Callable[..., Any]:
    fresh = {name: origin.layout for name, origin in tape.allocations.items()}
    seen_by_torch = set(tape.viewed)
    returned = [(y, tape.origin(y)) for y in _tensors([result])]

    def as_returned(y: Tensor, origin: _Origin) -> str:
        """A result that is all of its allocation is allocated in its own shape."""
        is_alone = sum(other == origin for _, other in returned) == 1 and origin.name not in seen_by_torch
        is_all = y.data_ptr() == origin.address and y.nbytes == y.untyped_storage().nbytes() and 0 not in y.stride()
        if origin.name not in fresh or not (is_alone and is_all):
            return tape.view(y, origin)
        fresh[origin.name] = _layout(y)
        return origin.name

    tape.add(f"return {tape.text(result, as_returned)}")
    if not (tape.is_whole and tape.pointers):
        return work
    lines = [f"{unpacking} = arguments"]
    lines += [f"{each.name}_at = {each.name}.data_ptr()" for each in inputs if each.name in tape.pointers]
    if tape.stream is not None:
        moved = [f"{x.name}_at % {_ALIGNMENT} != {x.address % _ALIGNMENT}" for x in inputs if x.name in tape.pointers]
        changes = [f"current_gpu() != {tape.stream}", "is_profiled()", *moved]
        lines.append(f"if {' or '.join(changes)}: return work(*arguments)")
        lines.append(f"stream = current_stream({tape.stream})")
        tape.constants |= {
            "is_profiled": _is_profiled,
            "current_gpu": torch._C._cuda_getDevice,
            "current_stream": torch._C._cuda_getCurrentRawStream,
        }
    for number, (line, used) in enumerate(tape.steps):
        if (name := f"t{number}") in fresh:
            shape, strides, dtype = fresh[name]
            line = f"{name} = allocate({shape}, {strides}, dtype={tape.constant(dtype)}, device=device)"
        lines += [line] + [f"{name}_at = {name}.data_ptr()"] * (name in tape.pointers)
        done = used.difference(*(later for _, later in tape.steps[number + 1 :]))
        lines += [f"del {name}" for name in sorted(done) if name.startswith("t")]
    names: dict[str, Any] = tape.constants | {"work": work, "allocate": torch.empty_strided, "device": device}
    exec("def replay(*arguments):\n    " + "\n    ".join(lines), names)
    return names["replay"]

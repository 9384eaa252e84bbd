"""Replaying a module's forward pass from CUDA graphs, without ever replaying a stale one."""

import functools
import gc
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from colofast.nn.guards import is_observed
from colofast.ops.backend import current_backend

# Their layers keep everything that can change in tensors. An adapter such as LoRA keeps switches in Python.
TRACEABLE_PACKAGES = ("torch.", "colofast.", "diffusers.")
Output = Tensor | tuple[Tensor, ...]


@dataclass
class _Capture:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Output


@functools.cache
def _side_stream(device: torch.device, priority: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority)


def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """As urgent as the current stream, because a graph's kernels keep the priority that they were captured at.

    torch's own default has priority 0, and belongs to whichever GPU captured first.
    """
    return _side_stream(device, torch.cuda.current_stream(device).priority)


@contextmanager
def capturing(stream: torch.cuda.Stream, pool: Any = None) -> Iterator[torch.cuda.CUDAGraph]:
    """`torch.cuda.graph`, made safe against the end of other graphs' lives."""
    graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # collecting an old graph would invalidate this capture
    # Destroying a graph frees its stream's cuBLAS workspace under any other graph that uses it (pytorch#193402).
    # Clearing on both sides, as torch.compile does, puts this graph's workspace in its own pool.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            yield graph
    finally:
        torch._C._cuda_clearCublasWorkspaces()
        if collecting:
            gc.enable()


def _on_gpu(module: nn.Module) -> bool:
    return next(module.parameters()).is_cuda


def _fingerprint(module: nn.Module) -> list[Hashable] | None:
    """What a graph freezes of `module`: its layers, and where their tensors are. None if it must not be captured."""
    found: list[Any] = []
    layers = [module]
    for layer in layers:  # grows as it goes; several times faster than Module.modules(), and this runs on each call
        if is_observed(layer) or not type(layer).__module__.startswith(TRACEABLE_PACKAGES):
            return None
        # The last two are switches of diffusers' that change the result.
        found.append((type(layer), vars(layer).get("use_tiling"), id(vars(layer).get("processor"))))
        tensors = (*layer._parameters.values(), *layer._buffers.values())
        found += [(x.data_ptr(), x.dtype, x.stride()) for x in tensors if x is not None]
        layers += [child for child in layer._modules.values() if child is not None]
    return found


class GraphCache:
    """Graphs of one module, one for each set of input shapes; the least recently used goes when it is full.

    Inputs are copied in and weights are read where they lie, so new values of either need no new capture.
    """

    def __init__(self, capacity: int = 4) -> None:
        self.capacity = capacity
        self.captures = 0  # made so far
        self._graphs: OrderedDict[Hashable, _Capture] = OrderedDict()
        self._state: list[Hashable] | None = None

    def __len__(self) -> int:
        return len(self._graphs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.capacity,)  # a copy starts empty

    def clear(self) -> None:
        self._graphs.clear()

    def bind(self, module: nn.Module) -> Callable[..., Any]:
        """A stand-in for `module` on tensor arguments, good until the module's layers or tensors are next replaced.

        Off a GPU, or where a layer has hooks or is not ours to reason about, that is the module itself.
        """
        state = _fingerprint(module) if _on_gpu(module) else None
        if state != self._state:
            self.clear()
            self._state = state
        return module if state is None else lambda *inputs: self._replay(module, inputs)

    def _replay(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> Output:
        settings = current_backend(), torch.backends.cuda.matmul.fp32_precision
        key = (*settings, *((x.shape, x.dtype) for x in inputs))
        with torch.cuda.device(inputs[0].device):
            if key not in self._graphs:
                self._graphs[key] = self._capture_making_room(module, inputs)
                if len(self._graphs) > self.capacity:
                    self._graphs.popitem(last=False)
            self._graphs.move_to_end(key)
            capture = self._graphs[key]
            for static, given in zip(capture.inputs, inputs, strict=True):
                static.copy_(given)
            capture.graph.replay()
            output = capture.output  # the next replay overwrites it
            return output.clone() if isinstance(output, Tensor) else tuple(x.clone() for x in output)

    def _capture_making_room(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> _Capture:
        """The trial run before a capture cannot use the memory of the other graphs, so on a small card they may go."""
        if self._graphs:
            with suppress(torch.OutOfMemoryError):
                return self._capture(module, inputs)
            self.clear()
        return self._capture(module, inputs)

    def _capture(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> _Capture:
        # Inference tensors could not be written to outside inference mode, so the static ones are ordinary.
        with torch.inference_mode(False), torch.no_grad():
            static = [x.clone() for x in inputs]
            module(*static)  # compiles kernels and makes library handles, neither of which can be captured
            # Graphs run one at a time and their outputs are copied at once, so they can share their memory.
            pool = next((capture.graph.pool() for capture in self._graphs.values()), None)
            with capturing(_capture_stream(inputs[0].device), pool) as graph:
                output = module(*static)
        self.captures += 1
        return _Capture(graph, static, output)

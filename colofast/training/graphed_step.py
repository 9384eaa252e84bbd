"""An optimiser step replayed from a CUDA graph, once a replay has been seen to do what an eager step does."""

import gc
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from colofast.sampling.graphs import capturing
from colofast.training.eager_step import EagerStep, T
from colofast.training.examples.batches import Batch
from colofast.training.replay_check import Snapshot, disagreement


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    loss: Tensor  # each replay overwrites it


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class GraphedStep(EagerStep):
    """The first step is eager: it compiles and checks the kernels, and makes the optimisers' state. The second is
    taken both ways, from the same state. If they agree the rest are replays, and otherwise eager, with one warning.

    A replay reads the batch, the learning rate and the loss scale from tensors, and its seed from torch's generator.
    A graph has only one seed, so with accumulation each pass is a replay: of the first, a middle or the last pass.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._recordings: dict[Hashable, _Recording] = {}
        self._part: Batch = {}  # where the graphs read their samples
        self._last_layout: list[Hashable] = []
        self._has_given_up = False

    def __call__(self, batch: Batch, step: int) -> Tensor:
        if self._has_given_up:
            return super().__call__(batch, step)
        if (layout := self._layout(batch)) != self._last_layout:
            self.forget()
            self._last_layout = layout
            return super().__call__(batch, step)
        if not self._recordings:
            return self._step_both_ways(batch, step)
        return self._in_passes(self._replay_pass, batch, step)

    def with_room(self, work: Callable[[], T]) -> T:
        try:
            return work()
        except torch.OutOfMemoryError:  # a graph keeps its activations' memory between steps
            if not self._recordings:
                raise
        self._give_up("the graph left too little memory for the work between steps")
        return work()

    def forget(self) -> None:
        self._recordings, self._part, self._last_layout = {}, {}, []

    @cached_property
    def _tensor_tables(self) -> list[Any]:
        """Walking the layers on each step would take longer than the replay."""
        return [table for layer in self.model.modules() for table in (layer._parameters, layer._buffers) if table]

    def _layout(self, batch: Batch) -> list[Hashable]:
        """What a graph freezes: the shapes of the batch, and where the model's tensors are."""
        places = [x.data_ptr() for table in self._tensor_tables for x in table.values() if x is not None]
        return [*((key, x.shape, x.dtype) for key, x in batch.items()), *places]

    def _kind(self, number: int) -> Hashable:
        """The first pass makes the gradients, the others add to them, and the last applies them."""
        return number == 0, number == self.settings.accumulation_steps - 1

    def _replay_pass(self, part: Batch, number: int) -> Tensor:
        for key, tensor in part.items():
            self._part[key].copy_(tensor)
        graph, loss = self._recordings[self._kind(number)]
        graph.replay()
        return loss.clone()

    def _step_both_ways(self, batch: Batch, step: int) -> Tensor:
        try:
            scale, start = self.scaler.get_scale(), Snapshot(self)
        except RuntimeError as error:  # such as a host with too little memory
            self._give_up(f"the state could not be copied, to check a replay against ({_first_line(error)})")
            return super().__call__(batch, step)
        try:
            with _refusing_to_wait():
                loss = super().__call__(batch, step)
            if self.scaler.get_scale() < scale:  # fp16 overflowed and nothing was updated, so the next step is compared
                return loss
            expected = start.changes(loss)
            self._capture(batch)
            start.restore()
            loss = self._in_passes(self._replay_pass, batch, step)
            cause = disagreement(start.changes(loss), expected)
        except torch.OutOfMemoryError:
            cause = "there is too little memory for one"
        except Exception as error:  # if it is no fault of the graph's, the eager step below raises it again
            # Ending a broken capture raises an error of its own, which says nothing of the cause.
            cause = f"the step could not be captured ({_first_line(error.__context__ or error)})"
        if not cause:
            return loss
        # A step can have stopped anywhere.
        self.model.zero_grad()
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.scaler.is_enabled())
        start.restore()
        self._give_up(cause)
        return super().__call__(batch, step)

    def _capture(self, batch: Batch) -> None:
        # With no samples and no learning rate, so that a graph which froze either cannot pass the check.
        passes = self.settings.accumulation_steps
        self._part = {key: torch.zeros_like(tensor.chunk(passes)[0]) for key, tensor in batch.items()}
        self._set_learning_rate(0)
        numbers = {self._kind(number): number for number in range(passes)}
        gc.collect()  # an autograd graph left over from an eager step would tie this one to the default stream
        with self._capturable():
            recordings = _record([partial(self._run_pass, self._part, n) for n in numbers.values()], self.device)
        self._recordings = dict(zip(numbers, recordings, strict=True))

    @contextmanager
    def _capturable(self) -> Iterator[None]:
        """Fused AdamW is the same either way, but refuses a capture without this flag and warns outside one with it."""
        try:
            for group in self.groups:
                group["capturable"] = True
            yield
        finally:
            for group in self.groups:
                group["capturable"] = False

    def _give_up(self, cause: str) -> None:
        self._has_given_up = True
        self.forget()
        gc.collect()
        torch.cuda.empty_cache()
        warnings.warn(f"training goes on without a CUDA graph, as with --no-cuda-graph: {cause}", stacklevel=2)


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0] or repr(error)


def _record(passes: Sequence[Callable[[], Tensor]], device: torch.device) -> list[_Recording]:
    """The graphs share their memory, so they must be replayed in this order."""
    stream, pool, recordings = torch.cuda.Stream(device), torch.cuda.graph_pool_handle(), []
    # Where CUDA breaks off a capture, torch leaves its stream current, and can leave the generator unable to draw.
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.current_stream(device)):
        try:
            for run in passes:
                with capturing(stream, pool) as graph:
                    recordings.append(_Recording(graph, run()))
        except Exception:
            generator = torch.cuda.default_generators[device.index]
            generator.graphsafe_set_state(generator.clone_state())
            raise
    return recordings


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Finds a wait for the device before it breaks off a capture, from which torch recovers badly."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)

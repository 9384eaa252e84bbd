"""Training batches. Sample number n is a function of the seed and n alone, so a run resumes exactly from a count,
and gives the same samples at any batch size, on any device and over any number of processes."""

import functools
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from enum import IntEnum
from typing import Protocol

import numpy as np
import torch

Example = dict[str, np.ndarray]
Batch = dict[str, torch.Tensor]

_THREADS = 2  # reading and drawing noise release the GIL
_BATCHES_AHEAD = 4


class Examples(Protocol):
    def __len__(self) -> int: ...

    def draw(self, position: int, rng: np.random.Generator) -> Example:
        """All that the loss needs for one example, its noise included. `rng` is the only source of randomness."""


class SeedUse(IntEnum):
    """Independent uses of one seed."""

    ORDER, EXAMPLE, MODEL, INITIAL_WEIGHTS = range(4)


def seeded_rng(seed: int, use: SeedUse, index: int = 0) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(use, index)))


def torch_seed(seed: int, use: SeedUse, index: int = 0) -> int:
    return int(seeded_rng(seed, use, index).integers(2**63))


def draw_sample(examples: Examples, seed: int, index: int) -> Example:
    """Each epoch visits every position once, in an order of its own."""
    epoch, offset = divmod(index, len(examples))
    position = int(_epoch_order(seed, epoch, len(examples))[offset])
    return examples.draw(position, seeded_rng(seed, SeedUse.EXAMPLE, index))


def batches(
    examples: Examples, seed: int, indices: Iterable[Sequence[int]], device: torch.device
) -> Generator[Batch, None, None]:
    """One batch per list of sample numbers, built ahead in threads and copied to the device without waiting."""

    def build(numbers: Sequence[int]) -> Batch:
        samples = [draw_sample(examples, seed, number) for number in numbers]
        batch = {key: torch.from_numpy(np.stack([sample[key] for sample in samples])) for key in samples[0]}
        if device.type != "cuda":
            return batch
        with torch.cuda.device(device):  # a new thread starts on GPU 0, and pinning would open a context there
            return {key: tensor.pin_memory() for key, tensor in batch.items()}

    def take() -> Batch:
        return {
            key: tensor.to(device, non_blocking=tensor.is_pinned()) for key, tensor in ahead.popleft().result().items()
        }

    ahead: deque[Future[Batch]] = deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        for numbers in indices:
            ahead.append(pool.submit(build, numbers))
            if len(ahead) > _BATCHES_AHEAD:
                yield take()
        while ahead:
            yield take()


@functools.lru_cache(maxsize=4)
def _epoch_order(seed: int, epoch: int, length: int) -> np.ndarray:
    return seeded_rng(seed, SeedUse.ORDER, epoch).permutation(length)

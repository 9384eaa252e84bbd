"""What the classifier and the segmenter share: a seeded start, batches of pixels, and a short optimisation."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

_WARMUP_SHARE = 0.1
_WEIGHT_DECAY = 0.05


class Arrays(Protocol):
    """Arrays of one shape, by number: a list, one stacked array, or an `ArrayStore`."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> np.ndarray: ...


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the weights that are made inside, and leaves the caller's random numbers as they were."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def shuffled_batches(count: int, batch_size: int, rng: np.random.Generator) -> Iterator[list[int]]:
    """Endless batches of numbers below `count`, each of which comes once in every pass."""
    waiting: list[int] = []
    while True:
        while len(waiting) < batch_size:
            waiting[:0] = rng.permutation(count).tolist()
        yield [waiting.pop() for _ in range(batch_size)]


def flipped(arrays: Sequence[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """Stacks (..., height, width, channels) arrays, each mirrored at random: an endoscope has no up or left."""
    return np.stack([np.flip(array, tuple(axis for axis in (-3, -2) if rng.random() < 0.5)) for array in arrays])


def to_pixels(batch: np.ndarray, device: torch.device | str | None) -> Tensor:
    """uint8 (batch, ..., 3) to float (batch, 3, ...) in [-1, 1]."""
    return torch.tensor(batch, device=device).movedim(-1, 1) / 127.5 - 1


def optimise(
    model: nn.Module,
    next_loss: Callable[[], Tensor],
    steps: int,
    learning_rate: float,
    on_step: Callable[[], None] | None,
) -> None:
    """AdamW with a warm-up and a cosine decay. Leaves the model in evaluation mode."""
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, weight_decay=_WEIGHT_DECAY, fused=True)
    model.train()
    for step in range(steps):
        warmth = min(1.0, (step + 1) / (_WARMUP_SHARE * steps))
        optimizer.param_groups[0]["lr"] = learning_rate * warmth * (1 + math.cos(math.pi * step / steps)) / 2
        next_loss().backward()
        optimizer.step()
        optimizer.zero_grad()
        if on_step:
            on_step()
    model.eval()

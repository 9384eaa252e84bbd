"""The forward process: 1000 steps with betas linear from 1e-4 to 0.02."""

import functools
import itertools
import operator
from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor

from colofast.specs.colodiff import TRAIN_STEPS, Prediction

PREDICTIONS = get_args(Prediction)
_MAX_CLEAN_WEIGHT = 10.0
_BETAS = [1e-4 + (0.02 - 1e-4) * step / (TRAIN_STEPS - 1) for step in range(TRAIN_STEPS)]
SIGNAL = list(itertools.accumulate((1 - beta for beta in _BETAS), operator.mul))  # ᾱ: the clean share of the variance


@functools.cache
def _amplitudes(device: torch.device) -> Tensor:
    return torch.tensor([(signal**0.5, (1 - signal) ** 0.5) for signal in SIGNAL], dtype=torch.float32, device=device)


def _weights(timesteps: Tensor, like: Tensor) -> tuple[Tensor, ...]:
    """sqrt(ᾱ) and sqrt(1 - ᾱ), shaped to multiply `like`."""
    pairs = _amplitudes(like.device)[timesteps]
    return pairs.view(*timesteps.shape, *[1] * (like.ndim - timesteps.ndim), 2).unbind(-1)


@dataclass(frozen=True)
class NoiseSchedule:
    """`timesteps` are (batch,) or (batch, frames) indices; `prediction` is what the model learns to give."""

    prediction: str = "noise"

    def add_noise(self, clean: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        signal, spread = _weights(timesteps, clean)
        return signal * clean + spread * noise

    def target(self, clean: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        if self.prediction == "noise":
            return noise
        if self.prediction == "clean":
            return clean
        signal, spread = _weights(timesteps, clean)
        return signal * noise - spread * clean

    def loss_weight(self, timesteps: Tensor) -> Tensor | float:
        """A clean prediction is scored as the v that it implies, up to a cap that keeps faint noise from ruling."""
        if self.prediction != "clean":
            return 1.0
        return _weights(timesteps, timesteps)[1].pow(-2).clamp(max=_MAX_CLEAN_WEIGHT)

"""ColoDiff's samplers. A step is a weighted sum of the latents and the prediction.

DDIM is that alone. Ancestral sampling adds fresh noise, and DPM-Solver++ a correction from the step before.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor

from colofast.sampling.schedule import SIGNAL, TRAIN_STEPS
from colofast.sampling.second_order import SECOND_ORDER, History, slope_weights
from colofast.specs.colodiff import ColoDiffSampling, Sampler

SAMPLERS, DEFAULT_SAMPLER = get_args(Sampler), ColoDiffSampling.sampler


def _weighted(latents: Tensor, prediction: Tensor, latent_weight: float, prediction_weight: float) -> Tensor:
    return torch.add(latents * latent_weight, prediction, alpha=prediction_weight)


@dataclass(frozen=True)
class Step:
    timestep: int
    latent_weight: float
    prediction_weight: float
    clean_weights: tuple[float, float]  # of the latents and the prediction, in the clean latents that they imply
    log_variances: tuple[float, float] | None = None  # the posterior's and beta's; None where no noise is added
    slope_weight: float | None = None  # None in a first-order sampler

    def advance(
        self, latents: Tensor, output: Tensor, noise: Tensor | None = None, history: History | None = None
    ) -> Tensor:
        """The next latents in fp32. `output` is the model's: its prediction, then any learned variance."""
        channels = latents.shape[2]
        prediction = output[:, :, :channels]
        mean = _weighted(latents, prediction, self.latent_weight, self.prediction_weight)
        if self.slope_weight is not None:
            if history is None:
                raise ValueError(f"a {SECOND_ORDER} step got no history; pass one History() to all steps of a run")
            return history.corrected(mean, _weighted(latents, prediction, *self.clean_weights), self.slope_weight)
        if self.log_variances is None or noise is None:
            return mean
        low, high = self.log_variances
        if output.shape[2] == channels:
            return mean.add_(noise, alpha=math.exp(low / 2))
        share = (output[:, :, channels:].float() + 1) / 2
        return mean.addcmul_(noise, torch.exp((low + share * (high - low)) / 2))


def _step(timestep: int, next_signal: float, sampler: str, prediction: str, slope_weight: float) -> Step:
    signal = SIGNAL[timestep]
    a, s = math.sqrt(signal), math.sqrt(1 - signal)
    # The clean latents and the noise that the prediction implies, as weights of (latents, prediction).
    clean, noise = {
        "noise": ((1 / a, -s / a), (0.0, 1.0)),
        "v": ((a, -s), (s, a)),
        "clean": ((0.0, 1.0), (1 / s, -a / s)),
    }[prediction]

    beta = 1 - signal / next_signal
    variance = beta * (1 - next_signal) / (1 - signal) if sampler == "ancestral" else 0.0
    kept = math.sqrt(1 - next_signal - variance)
    weights = [math.sqrt(next_signal) * c + kept * n for c, n in zip(clean, noise, strict=True)]
    log_variances = (math.log(variance), math.log(beta)) if variance else None
    slope = math.sqrt(next_signal) * slope_weight if sampler == SECOND_ORDER else None
    return Step(timestep, weights[0], weights[1], clean, log_variances, slope)


def _timesteps(count: int, sampler: str) -> list[int]:
    if sampler == SECOND_ORDER or count == 1:  # a pass at timestep 0 would change almost nothing
        return [round(index * TRAIN_STEPS / count) - 1 for index in range(count, 0, -1)]
    return [round(index * (TRAIN_STEPS - 1) / (count - 1)) for index in reversed(range(count))]  # Latte's


def check_sampler(sampler: str, choices: Sequence[str]) -> None:
    if sampler not in choices:
        raise ValueError(f"unknown sampler {sampler!r} for this model; choose from {', '.join(choices)}")


def plan_steps(count: int, sampler: str = DEFAULT_SAMPLER, prediction: str = "noise") -> list[Step]:
    """`count` evenly spaced steps from pure noise. The last one returns the predicted clean latents."""
    check_sampler(sampler, SAMPLERS)
    if not 1 <= count <= TRAIN_STEPS:
        raise ValueError(f"the number of steps must be from 1 to {TRAIN_STEPS}, not {count}")
    timesteps = _timesteps(count, sampler)
    signals = [*(SIGNAL[timestep] for timestep in timesteps), 1.0]
    slopes = slope_weights([math.sqrt((1 - signal) / signal) for signal in signals])
    return [
        _step(timestep, next_signal, sampler, prediction, slope)
        for timestep, next_signal, slope in zip(timesteps, signals[1:], slopes, strict=True)
    ]


def guided(conditional: Tensor, null: Tensor, scale: float, channels: int) -> Tensor:
    """null + scale (conditional - null) in fp32. A learned variance, past `channels`, stays as it is."""
    prediction = torch.lerp(null[:, :, :channels].float(), conditional[:, :, :channels].float(), scale)
    return torch.cat([prediction, conditional[:, :, channels:]], 2)

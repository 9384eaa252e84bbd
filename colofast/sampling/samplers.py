"""DDIM and ancestral sampling. In both, a step is a weighted sum of the latents, the prediction and fresh noise."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from colofast.sampling.schedule import SIGNAL, TRAIN_STEPS

SAMPLERS = ("ddim", "ancestral")


@dataclass(frozen=True)
class Step:
    timestep: int
    latent_weight: float
    prediction_weight: float
    log_variances: tuple[float, float] | None = None  # the posterior's and beta's; None where no noise is added

    def advance(self, latents: Tensor, output: Tensor, noise: Tensor | None = None) -> Tensor:
        """The next latents in fp32. `output` is the model's: its prediction, then any learned variance."""
        channels = latents.shape[2]
        mean = torch.add(latents * self.latent_weight, output[:, :, :channels], alpha=self.prediction_weight)
        if self.log_variances is None or noise is None:
            return mean
        low, high = self.log_variances
        if output.shape[2] == channels:
            return mean.add_(noise, alpha=math.exp(low / 2))
        share = (output[:, :, channels:].float() + 1) / 2
        return mean.addcmul_(noise, torch.exp((low + share * (high - low)) / 2))


def _step(timestep: int, next_signal: float, sampler: str, prediction: str) -> Step:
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
    return Step(timestep, weights[0], weights[1], (math.log(variance), math.log(beta)) if variance else None)


def plan_steps(count: int, sampler: str = "ddim", prediction: str = "noise") -> list[Step]:
    """`count` evenly spaced steps from pure noise. The last one returns the predicted clean latents."""
    if sampler not in SAMPLERS:
        raise ValueError(f"unknown sampler {sampler!r}; choose from {', '.join(SAMPLERS)}")
    if not 1 <= count <= TRAIN_STEPS:
        raise ValueError(f"the number of steps must be from 1 to {TRAIN_STEPS}, not {count}")
    last = TRAIN_STEPS - 1
    timesteps = [round(index * last / (count - 1)) for index in reversed(range(count))] if count > 1 else [last]
    next_signals = [*(SIGNAL[timestep] for timestep in timesteps[1:]), 1.0]
    return [_step(*pair, sampler, prediction) for pair in zip(timesteps, next_signals, strict=True)]


def guided(conditional: Tensor, null: Tensor, scale: float, channels: int) -> Tensor:
    """null + scale (conditional - null) in fp32. A learned variance, past `channels`, stays as it is."""
    prediction = torch.lerp(null[:, :, :channels].float(), conditional[:, :, :channels].float(), scale)
    return torch.cat([prediction, conditional[:, :, channels:]], 2)

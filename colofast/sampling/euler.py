"""Stable Video Diffusion's noise levels, its preconditioning, and Euler's method over them. All of it is fp32.

A noisy clip is x = clean + σ noise. The network sees x scaled to unit variance, and predicts the velocity.
"""

import torch
from torch import Tensor

SIGMA_MAX, SIGMA_MIN, RHO = 700.0, 0.002, 7
MAX_STEPS = 1000


def karras_sigmas(count: int) -> Tensor:
    """The `count` noise levels that sampling visits, from the highest, followed by zero."""
    if not 1 <= count <= MAX_STEPS:
        raise ValueError(f"the number of steps must be from 1 to {MAX_STEPS}, not {count}")
    roots = torch.linspace(SIGMA_MAX ** (1 / RHO), SIGMA_MIN ** (1 / RHO), count, dtype=torch.float64, device="cpu")
    return torch.cat([roots**RHO, roots.new_zeros(1)]).float()


def input_scale(sigma: Tensor) -> Tensor:
    return torch.rsqrt(sigma.square() + 1)


def timestep_of(sigma: Tensor) -> Tensor:
    return sigma.log() / 4


def velocity(clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
    """What the network should predict. Its squared error is that of the clean clip, weighted by (1 + σ²) / σ²."""
    return (noise - sigma * clean) * input_scale(sigma)


def predicted_clean(latents: Tensor, prediction: Tensor, sigma: Tensor) -> Tensor:
    scale = input_scale(sigma)
    return (latents * scale - sigma * prediction.float()) * scale


def euler_step(latents: Tensor, prediction: Tensor, sigma: Tensor, next_sigma: Tensor) -> Tensor:
    scale = input_scale(sigma)
    noise = (latents * (sigma * scale) + prediction.float()) * scale  # (x - predicted clean) / σ, with no cancellation
    return torch.addcmul(latents, noise, next_sigma - sigma)

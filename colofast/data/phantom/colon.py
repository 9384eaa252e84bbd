"""The phantom's shape, and the camera's path through it. The tube runs along z, and its mean radius is 1."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

POLYP_SPACING = 1.5  # far denser than in a patient, so that every clip shows one


@dataclass(frozen=True)
class Wave:
    amplitude: float
    frequency: float
    phase: float

    def __call__(self, position: Tensor) -> Tensor:
        return torch.sin(position * self.frequency + self.phase) * self.amplitude


class Colon:
    """An endless tube. Every part is a closed form in z or in time, so a longer clip starts as a shorter one does."""

    def __init__(self, rng: np.random.Generator) -> None:
        def wave(amplitude: float, frequency: float) -> Wave:
            return Wave(amplitude * rng.uniform(0.7, 1), frequency * rng.uniform(0.75, 1.25), rng.uniform(0, math.tau))

        self._bend = wave(1.1, 0.36), wave(1.1, 0.36)
        self._calibre = wave(0.08, 0.9)
        self._fold_frequency, self._fold_jitter = math.tau / rng.uniform(0.9, 1.25), wave(0.9, 1.3)
        self._fold_offset = wave(0.13, 2.3), wave(0.13, 1.7)  # a fold is taller on one side: a crescent
        self._corners = wave(0.2, 0.5), wave(0.2, 0.5)
        self._polyp_start = rng.uniform(0, POLYP_SPACING)
        self._polyp_angle, self._polyp_size = wave(9.0, 1.1), wave(0.06, 2.7)
        self._start, self._speed, self._surge = rng.uniform(0, 5), rng.uniform(0.05, 0.08), wave(0.12, 0.16)
        self._sway, self._glance = (wave(0.18, 0.13), wave(0.18, 0.13)), (wave(0.4, 0.11), wave(0.4, 0.11))
        self._roll_start, self._roll = rng.uniform(0, math.tau), wave(0.35, 0.05)

    def axis(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return self._bend[0](z), self._bend[1](z)

    def wall(self, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
        """Negative in the lumen, and zero on the wall."""
        fold = torch.exp(2.5 * (torch.cos(z * self._fold_frequency + self._fold_jitter(z)) - 1))  # 1 on a crest
        axis_x, axis_y = self.axis(z)
        x, y = x - (axis_x + fold * self._fold_offset[0](z)), y - (axis_y + fold * self._fold_offset[1](z))
        radius = 1.08 + self._calibre(z) - 0.26 * fold
        xx, yy = x * x, y * y
        # r³ cos 3θ and r³ sin 3θ, which round the section towards a triangle.
        corners = self._corners[0](z) * x * (xx - 3 * yy) + self._corners[1](z) * y * (3 * xx - yy)
        squared = xx + yy
        return squared + corners / (0.5 + squared) - radius * radius

    def polyps(self, near: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The next `count` spheres from each z in `near` (N,): centres (N, count, 3) and radii (N, count)."""
        first = torch.floor((near - self._polyp_start) / POLYP_SPACING)
        z = (first[:, None] + torch.arange(count, device=near.device)) * POLYP_SPACING + self._polyp_start
        angle, (x, y) = self._polyp_angle(z), self.axis(z)
        return torch.stack([x + 0.92 * angle.cos(), y + 0.92 * angle.sin(), z], -1), 0.45 + self._polyp_size(z)

    def camera(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """At each frame number (N,): the position (N, 3), and the right, down and forward unit vectors (N, 3, 3)."""

        def near_axis(z: Tensor, offsets: tuple[Wave, Wave]) -> Tensor:
            return torch.stack(
                [*(own + offset(frames) for own, offset in zip(self.axis(z), offsets, strict=True)), z], -1
            )

        z = self._start + self._speed * frames + self._surge(frames)
        position = near_axis(z, self._sway)
        forward = F.normalize(near_axis(z + 2.5, self._glance) - position, dim=-1)
        roll = self._roll_start + self._roll(frames)
        upright = torch.stack([roll.cos(), roll.sin(), torch.zeros_like(roll)], -1)
        right = F.normalize(torch.linalg.cross(upright, forward), dim=-1)
        return position, torch.stack([right, torch.linalg.cross(forward, right), forward], 1)

"""Seeded noise."""

from collections.abc import Sequence

import torch
from torch import Tensor

Generators = torch.Generator | Sequence[torch.Generator] | None


def draw_noise(shape: Sequence[int], generator: Generators, device: torch.device) -> Tensor:
    """fp32 noise on `device`, from one generator or from one for each clip.

    It is drawn where the generator lives, so a CPU generator gives the same noise whatever the device.
    """
    if isinstance(generator, Sequence):
        if len(generator) != shape[0]:
            raise ValueError(f"got {len(generator)} generators for {shape[0]} clips; give one, or one for each")
        return torch.stack([draw_noise(shape[1:], own, device) for own in generator])
    source = device if generator is None else generator.device
    return torch.randn(tuple(shape), generator=generator, device=source, dtype=torch.float32).to(device)

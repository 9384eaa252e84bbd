"""Seeded noise."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Generators = torch.Generator | Sequence[torch.Generator] | None


def send(x: Tensor, device: torch.device) -> Tensor:
    """`x` on `device`. Unlike a plain copy to a GPU, this does not wait for the work that is queued there."""
    return x.pin_memory().to(device, non_blocking=True) if x.is_cpu and device.type == "cuda" else x.to(device)


def draw_noise(
    shape: Sequence[int], generator: Generators, device: torch.device, draw: Callable[..., Tensor] = torch.randn
) -> Tensor:
    """fp32 noise on `device`, from one generator or from one for each clip. `draw` may be `torch.rand`.

    It is drawn where the generator lives, so a CPU generator gives the same noise whatever the device.
    """
    if isinstance(generator, Sequence):
        if len(generator) != shape[0]:
            raise ValueError(f"got {len(generator)} generators for {shape[0]} clips; give one, or one for each")
        return torch.stack([draw_noise(shape[1:], own, device, draw) for own in generator])
    if not isinstance(generator, torch.Generator | None):
        raise ValueError(
            f"generator must be a torch.Generator, such as torch.Generator().manual_seed(1), not {generator!r}"
        )
    source = device if generator is None else generator.device
    return send(draw(tuple(shape), generator=generator, device=source, dtype=torch.float32), device)

"""The fixed sinusoidal codes of timesteps, frames and patch positions, as Latte lays them out."""

import torch
from torch import Tensor

TIME_FEATURES = 256


def _angles(positions: Tensor, count: int) -> Tensor:
    return positions.float()[..., None] * 10000 ** (torch.arange(count, device=positions.device) / -count)


def _sin_cos(length: int, width: int, device: torch.device | None) -> Tensor:
    angles = _angles(torch.arange(length, device=device), width // 2)
    return torch.cat([angles.sin(), angles.cos()], -1)


def timestep_features(timesteps: Tensor) -> Tensor:
    """(...) -> (..., TIME_FEATURES), cosines first."""
    angles = _angles(timesteps, TIME_FEATURES // 2)
    return torch.cat([angles.cos(), angles.sin()], -1)


def frame_table(frames: int, width: int, device: torch.device | None = None) -> Tensor:
    """(frames, width)."""
    return _sin_cos(frames, width, device)


def position_table(rows: int, cols: int, width: int, device: torch.device | None = None) -> Tensor:
    """(rows × cols, width), row-major: the column's code, then the row's."""
    by_col = _sin_cos(cols, width // 2, device).expand(rows, -1, -1)
    by_row = _sin_cos(rows, width // 2, device)[:, None].expand(-1, cols, -1)
    return torch.cat([by_col, by_row], -1).flatten(0, 1)

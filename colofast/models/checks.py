"""Checks that the models and their configurations share."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Attributes = Mapping[str, Sequence[str]]

# Far above any published model, and low enough that a damaged config.json is refused before anything is built.
MAX_WIDTH = 16_384  # of whatever has no limit of its own below
LIMITS = {"depth": 256, "res_blocks": 16, "frames": 4096, "patch_size": 256, "downscale": 256, "vocab_size": 2**20}
LIMITS |= {"grid_size": 1024, "layers_per_block": 16, "transformer_layers_per_block": 16}
MAX_LEVELS = 8  # of a UNet or a tokenizer


def check_positive(config: Any, *names: str) -> None:
    for name in names:
        if not isinstance(value := getattr(config, name), int) or value < 1:
            raise ValueError(f"{name} must be a positive integer, not {value!r}")
        check_limit(name, value)


def check_limit(name: str, value: Any) -> None:
    """For a number, or a tuple with one for each level."""
    if isinstance(value, tuple):
        if len(value) > MAX_LEVELS:
            raise ValueError(f"{name} may have at most {MAX_LEVELS} entries, not {len(value)}")
        for entry in value:
            check_limit(name, entry)
    elif isinstance(value, int | float) and value > (most := LIMITS.get(name, MAX_WIDTH)):
        raise ValueError(f"{name} must be at most {most:,}, not {value}")


def check_shares(config: Any, *names: str) -> None:
    for name in names:
        if not 0 <= getattr(config, name) <= 1:
            raise ValueError(f"{name} must be between 0 and 1, not {getattr(config, name)}")


def checked_attributes(attributes: Attributes) -> dict[str, tuple[str, ...]]:
    """With tuples for the lists that JSON gives, so that a configuration equals itself after saving."""
    for name, values in attributes.items():
        if not values or len(set(values)) != len(values) or not all(isinstance(value, str) for value in values):
            raise ValueError(f"attribute {name!r} needs one or more distinct strings, not {tuple(values)}")
    return {name: tuple(values) for name, values in attributes.items()}


def preset_fields(presets: Mapping[str, dict[str, Any]], name: str) -> dict[str, Any]:
    if name not in presets:
        raise ValueError(f"unknown preset {name!r}; choose from {', '.join(presets)}")
    return presets[name]


def check_indices(name: str, indices: Tensor, count: int) -> None:
    """Raise unless all are rows of a table of `count`. Out of range, a GPU's lookup would end the CUDA context."""
    if indices.is_floating_point() or indices.dtype == torch.bool:
        raise ValueError(f"{name} must be integers, not {indices.dtype}")
    if torch.compiler.is_compiling() or indices.is_meta or indices.numel() == 0:
        return
    if indices.is_cuda and torch.cuda.is_current_stream_capturing():  # a graph cannot read values back
        return
    lowest, highest = torch.stack(indices.aminmax()).tolist()
    if lowest < 0 or highest >= count:
        raise ValueError(f"{name} must be from 0 to {count - 1}, and got {lowest if lowest < 0 else highest}")


def check_finite(is_finite: Tensor | bool, work: str, part: str) -> None:
    """Raise unless `is_finite`. Rounding to pixels or to tokens would hide NaN and infinity, so ask before it."""
    if not is_finite:
        raise ValueError(
            f"{work} gave NaN or infinity: its input holds some, or {part} is damaged or overflows this precision; "
            "try fp32"
        )

"""What every model can do: be built from weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from colofast.models.checkpoints import load_weights, read_checkpoint, state_dict_in


class Base(NamedTuple):
    """Where an adapter's pretrained weights came from, and their digest then."""

    name: str
    digest: str


class Model(nn.Module):
    """A subclass is built by `cls(config)`, and keeps that as `config`."""

    CHECKPOINT_KEYS: ClassVar[tuple[str, ...]] = ("model", "module", "state_dict")  # where released files have it
    config: Any
    base: Base | None = None

    @classmethod
    def from_weights(cls, config: Any, weights: Mapping[str, Tensor]) -> Self:
        """An fp32 model in evaluation mode, without spending time on initial values."""
        with torch.device("meta"):
            model = cls(config)
        load_weights(model, weights)
        return model.eval()

    @classmethod
    def from_released(cls, weights: Mapping[str, Tensor], **fields: Any) -> Self:
        """The model of another project's state dict. `fields` set what that does not store."""
        raise ValueError(f"{cls.__name__} reads no other project's files")

    @classmethod
    def from_file(cls, path: str | Path, content: Any = None, **fields: Any) -> Self:
        """`from_released` of a checkpoint file, whose `content` may have been read already."""
        weights = state_dict_in(read_checkpoint(path) if content is None else content, path, cls.CHECKPOINT_KEYS)
        try:
            return cls.from_released(weights, **fields)
        except ValueError as error:
            raise ValueError(f"cannot import {path}: {error}") from error

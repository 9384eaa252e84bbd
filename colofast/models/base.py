"""What every model can do: be built from weights, which are read without running anything that a file contains."""

import argparse
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from safetensors.torch import load_file
from torch import Tensor, nn


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def read_checkpoint(path: str | Path) -> Any:
    """What a safetensors or torch file holds."""
    path = Path(path)
    if not path.is_file():
        raise ValueError(f"{path} is not a file")
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # training scripts save their arguments
            is_safetensors = path.suffix.lower() == ".safetensors"
            return load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(f"{path} is damaged, or holds objects besides tensors, which could run code") from error
    except Exception as error:  # damage surfaces as anything from EOFError to KeyError
        reason = "torch cannot read it" if isinstance(error, LookupError | EOFError) else first_line(error)
        raise ValueError(f"{path} is damaged or not a checkpoint: {reason}") from error


def state_dict_in(content: Any, path: str | Path, preferred: Sequence[str] = ()) -> dict[str, Tensor]:
    """Under the first `preferred` key that the content of the file at `path` has, or bare."""
    if isinstance(content, Mapping):
        content = next((content[key] for key in preferred if key in content), content)
    if not isinstance(content, Mapping) or not all(isinstance(value, Tensor) for value in content.values()):
        raise ValueError(
            f"{path} holds no state dict" + (f", bare or under {' or '.join(preferred)}" if preferred else "")
        )
    return {str(name).removeprefix("module.").removeprefix("_orig_mod."): value for name, value in content.items()}


def read_weights(path: str | Path, preferred: Sequence[str] = ()) -> dict[str, Tensor]:
    return state_dict_in(read_checkpoint(path), path, preferred)


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Give `model` an fp32 copy of exactly these weights, or name the first that does not fit."""
    expected = model.state_dict()
    if missing := sorted(expected.keys() - weights.keys()):
        raise ValueError(f"{len(missing)} weights are missing, {missing[0]} first")
    if unexpected := sorted(weights.keys() - expected.keys()):
        raise ValueError(f"{len(unexpected)} weights have no place in the model, {unexpected[0]} first")
    for name, value in weights.items():
        if value.shape != expected[name].shape:
            raise ValueError(f"{name} is {tuple(value.shape)}, and the model needs {tuple(expected[name].shape)}")
    # Copied even when already fp32: safetensors maps its file, which the user may go on to replace.
    model.load_state_dict({name: value.to(torch.float32, copy=True) for name, value in weights.items()}, assign=True)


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

"""What the models' configurations share.

Their limits are far above any published model, and low enough that a damaged config.json is refused before anything
is built.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, ClassVar, Self

from colofast.options import MAX_SIDE, Options, option

Attributes = Mapping[str, Sequence[str]]

DEFAULT_VAE = "stabilityai/sd-vae-ft-mse"
MAX_WIDTH, MAX_DEPTH, MAX_LAYERS_IN_A_LEVEL = 16_384, 256, 16
MAX_LEVELS = 8  # of a UNet or a tokenizer
count = partial(option, least=1, most=MAX_WIDTH)
share = partial(option, least=0, most=1)


def _frozen(name: str, value: Any) -> Any:
    """With tuples for the lists that JSON gives, so that a configuration equals itself after saving."""
    if isinstance(value, Mapping):
        return {key: tuple(own) if name == "attributes" else _frozen(key, own) for key, own in value.items()}
    if not isinstance(value, list | tuple):
        return value
    if len(value) > MAX_LEVELS and not isinstance(value[0], str):
        raise ValueError(f"{name} may have at most {MAX_LEVELS} entries, not {len(value)}")
    return tuple(_frozen(name, entry) for entry in value)


@dataclass(frozen=True)
class ModelConfig(Options):
    """What a model is made of. A subclass is a frozen dataclass of values that JSON can hold."""

    PRESETS: ClassVar[Mapping[str, Mapping[str, Any]]] = {"default": {}}
    DEFAULT_PRESET: ClassVar = "default"

    def __post_init__(self) -> None:
        for each in fields(self):
            object.__setattr__(self, each.name, _frozen(each.name, getattr(self, each.name)))
        super().__post_init__()

    @classmethod
    def preset(cls, name: str, **overrides: Any) -> Self:
        """The named size, with any fields changed."""
        if name not in cls.PRESETS:
            raise ValueError(f"unknown preset {name!r}; choose from {', '.join(cls.PRESETS)}")
        return cls(**{**cls.PRESETS[name], **overrides})

    @property
    def classes(self) -> Attributes:
        """The labels that the model takes, by attribute."""
        return {}

    @property
    def summary(self) -> str:
        """Its main sizes, for a message."""
        main = ("depth", "width", "heads", "frames", "vocab_size")
        return ", ".join(f"{name} {value}" for name, value in vars(self).items() if name in main)


@dataclass(frozen=True, kw_only=True)
class LabelledConfig(ModelConfig):
    """Of a model that is conditioned on labels."""

    attributes: Attributes = field(default_factory=dict)  # {"finding": ("normal", "polyp")}
    label_dropout: float = share(0.1, "Share of clips trained without their label.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, values in self.attributes.items():
            if not values or len(set(values)) != len(values) or not all(isinstance(value, str) for value in values):
                raise ValueError(f"attribute {name!r} needs one or more distinct strings, not {values}")

    @property
    def classes(self) -> Attributes:
        return self.attributes

    @property
    def null_labels(self) -> list[int]:
        """Each attribute's "not given" index, which follows its values."""
        return [len(values) for values in self.attributes.values()]


def latent_size(height: int, width: int, downscale: int, patch_size: int = 1) -> tuple[int, int]:
    """The latents' (height, width) for frames of this size, which the VAE and the patches must divide."""
    if not (0 < height <= MAX_SIDE and 0 < width <= MAX_SIDE):
        raise ValueError(f"width and height must be from 1 to {MAX_SIDE}, not {width}x{height}")
    step = downscale * patch_size
    if height % step or width % step:
        below = f"{max(width // step, 1) * step}x{max(height // step, 1) * step}"
        above = f"{-(-width // step) * step}x{-(-height // step) * step}"
        nearest = " or ".join(dict.fromkeys([below, above]))
        raise ValueError(f"width and height must be multiples of {step}, not {width}x{height}; try {nearest}")
    return height // downscale, width // downscale

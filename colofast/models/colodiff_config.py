"""What a ColoDiff is made of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from colofast.models.checks import check_limit, check_positive, check_shares, checked_attributes, preset_fields
from colofast.sampling import PREDICTIONS, TRAIN_STEPS

PRESETS: dict[str, dict[str, Any]] = {
    # For pixels. A patch has as many values as a token, which leaves no room to carry noise through to the output.
    "demo": {"depth": 7, "width": 192, "heads": 6, "patch_size": 8, "latent_size": (64, 64), "prediction": "clean"},
    # Small models stay near noise for long when they predict it, so these two predict v.
    "tiny": {"depth": 4, "width": 128, "heads": 4, "prediction": "v"},
    "small": {"depth": 12, "width": 384, "heads": 6, "prediction": "v"},
    "base": {"depth": 12, "width": 768, "heads": 12},
    "paper": {"depth": 28, "width": 1024, "heads": 16},
    "paper-deep": {"depth": 56, "width": 1024, "heads": 16},
    "endora-xl": {"depth": 28, "width": 1152, "heads": 16},
}


@dataclass(frozen=True)
class ColoDiffConfig:
    depth: int = 28  # blocks; every second one attends across frames
    width: int = 1024
    heads: int = 16
    patch_size: int = 2
    channels: int = 4
    frames: int = 16  # this and latent_size are the size it is trained at; any other runs too
    latent_size: tuple[int, int] = (16, 16)  # height, width
    attributes: Mapping[str, Sequence[str]] = field(default_factory=dict)  # {"finding": ("normal", "polyp")}
    learn_variance: bool = False
    prediction: Literal["noise", "v", "clean"] = "noise"
    label_dropout: float = 0.1
    context_share: float = 0.25  # of training clips, whose first frames are given clean
    max_context_frames: int = 4
    context_noise: int = 0  # the highest timestep that they are noised to, so that a stream forgives its own errors
    # The paper's ablations.
    timestream: bool = True  # False: every block attends within a frame
    content_embed: bool = True  # False: no Embed in the values
    learn_prototypes: bool = True  # False: the class codes keep their initial values

    def __post_init__(self) -> None:
        # JSON gives lists; a configuration should equal itself after saving.
        object.__setattr__(self, "latent_size", tuple(self.latent_size))
        object.__setattr__(self, "attributes", checked_attributes(self.attributes))
        check_positive(self, "depth", "width", "heads", "patch_size", "channels", "frames")
        check_limit("latent_size", self.latent_size)
        if self.width % self.heads or self.width % 4:
            raise ValueError(f"width {self.width} must be a multiple of 4 and of the {self.heads} heads")
        if len(self.latent_size) != 2 or any(side < 1 or side % self.patch_size for side in self.latent_size):
            raise ValueError(
                f"latent_size must be two multiples of the patch size {self.patch_size}, not {self.latent_size}"
            )
        if self.prediction not in PREDICTIONS:
            raise ValueError(f"prediction must be 'noise', 'v' or 'clean', not {self.prediction!r}")
        check_shares(self, "label_dropout", "context_share")
        if self.max_context_frames < 0:
            raise ValueError(f"max_context_frames must be 0 or more, not {self.max_context_frames}")
        if not isinstance(self.context_noise, int) or not 0 <= self.context_noise < TRAIN_STEPS:
            raise ValueError(f"context_noise is a timestep from 0 to {TRAIN_STEPS - 1}, not {self.context_noise!r}")

    @classmethod
    def preset(cls, name: str, **overrides: Any) -> Self:
        return cls(**preset_fields(PRESETS, name) | overrides)

    @property
    def out_channels(self) -> int:
        return self.channels * (2 if self.learn_variance else 1)

    @property
    def null_labels(self) -> list[int]:
        """Each attribute's "not given" index, which follows its values."""
        return [len(values) for values in self.attributes.values()]

"""What an EndoGen is made of."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from colofast.models.checks import Attributes, check_positive, check_shares, checked_attributes, preset_fields
from colofast.models.codec import latent_size
from colofast.ops.sat_mask import check_sat_settings

HEAD_DIM = 64  # of every released model, whose files do not store their number of heads
MAX_GRID_SIZE = 128
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {"depth": 4, "width": 128, "heads": 2},
    "B": {"depth": 12, "width": 768, "heads": 12},
    "L": {"depth": 24, "width": 1024, "heads": 16},
    "XL": {"depth": 36, "width": 1280, "heads": 20},
}


def cells_per_side(frames: int) -> int:
    """The side of the square grid that a clip's frames fill."""
    side = math.isqrt(max(frames, 1))
    if side**2 != frames:
        raise ValueError(f"{frames} frames do not fill a square grid; try {side**2} or {(side + 1) ** 2}")
    return side


@dataclass(frozen=True)
class EndoGenConfig:
    depth: int = 12
    width: int = 768
    heads: int = 12
    vocab_size: int = 16384
    grid_size: int = 32  # a clip is grid_size² tokens
    frames: int = 16
    attributes: Attributes = field(default_factory=dict)  # {"finding": ("normal", "polyp")}
    downscale: int = 16  # of its tokenizer: the side, in pixels, of the square that a token stands for
    codebook: str = ""  # its tokenizer's `codebook_digest`, which released files do not record
    norm_eps: float = 1e-5
    dropout: float = 0.1  # after attention and after the feed-forward branch
    label_dropout: float = 0.1
    # The paper's ablations.
    sgp: bool = True  # False: each frame is tokenised alone, and the frames' tokens follow one another
    sat: bool = True  # False: no token masking in training
    p_max: float = 0.3
    sat_segment: int = 8
    sat_rule: str = "paper"  # or "released"

    def __post_init__(self) -> None:
        object.__setattr__(self, "attributes", checked_attributes(self.attributes))
        check_positive(self, "depth", "width", "heads", "vocab_size", "grid_size", "frames", "downscale")
        check_shares(self, "dropout", "label_dropout")
        check_sat_settings(self.sat_segment, self.p_max, self.sat_rule)
        if self.width % (4 * self.heads):
            raise ValueError(f"width {self.width} must be a multiple of 4 times the {self.heads} heads")
        if self.grid_size > MAX_GRID_SIZE:
            raise ValueError(f"grid_size must be at most {MAX_GRID_SIZE} tokens a side, not {self.grid_size}")
        # Without SGP, each frame needs whole tokens of its own.
        if self.grid_size * (self.downscale if self.sgp else 1) % cells_per_side(self.frames):
            raise ValueError(f"a grid of {self.grid_size} tokens a side does not split into {self.frames} frames")

    @classmethod
    def preset(cls, name: str, **overrides: Any) -> Self:
        return cls(**preset_fields(PRESETS, name) | overrides)

    def sized(self, frames: int | None, height: int | None, width: int | None) -> Self:
        """The same model for clips of another shape. What is None stays, but one side alone sets both."""
        if frames is None and height is None and width is None:
            return self
        frames = self.frames if frames is None else frames
        sides = [side for side in (height, width) if side is not None] or [self.frame_size]
        if sides[0] != sides[-1]:
            raise ValueError(f"EndoGen's frames are square, not {width}x{height}; try {min(sides)}x{min(sides)}")
        grid_size = cells_per_side(frames) * latent_size(sides[0], sides[0], self.downscale, 1)[0]
        if grid_size > MAX_GRID_SIZE:
            raise ValueError(
                f"{frames} frames of {sides[0]}x{sides[0]} are {grid_size**2} tokens, and a clip may have "
                f"{MAX_GRID_SIZE**2}; take fewer or smaller frames"
            )
        return replace(self, frames=frames, grid_size=grid_size)

    @property
    def frame_size(self) -> int:
        """The side of a frame, in pixels."""
        return self.grid_size * self.downscale // cells_per_side(self.frames)

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def hidden(self) -> int:
        """The feed-forward branch's inner width: 8/3 of the model's, rounded up to a multiple of 256."""
        return -(-(8 * self.width // 3) // 256) * 256

    @property
    def tokens(self) -> int:
        return self.grid_size**2

    @property
    def null_labels(self) -> list[int]:
        """Each attribute's "not given" index, which follows its values."""
        return [len(values) for values in self.attributes.values()]

    @property
    def class_rows(self) -> Sequence[int]:
        """How many rows of the class table each attribute has, its null included. They follow one another."""
        return [null + 1 for null in self.null_labels] or [1]

    @property
    def class_names(self) -> list[tuple[str, str | None]]:
        """The attribute and the value of each row of the class table. A null's value is None."""
        return [(name, value) for name, values in self.attributes.items() for value in (*values, None)] or [("", None)]

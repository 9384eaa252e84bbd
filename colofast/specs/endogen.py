"""EndoGen: a GPT that writes a clip's tokens one at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

from colofast.options import GuidedSampling, Recipe, changeable, option
from colofast.specs.config import MAX_DEPTH, LabelledConfig, count, latent_size, share
from colofast.specs.spec import FrozenPart, Importer, ModelSpec, Release

HEAD_DIM = 64  # of every released model, whose files do not store their number of heads
MAX_GRID_SIZE = 128
DEFAULT_TOKENIZER = "FoundationVision/LlamaGen"
_FILES = "https://github.com/CUHK-AIM-Group/EndoGen/releases/download/models/"
_HYPERKVASIR = (
    "barretts",
    "cancer",
    "esophagitis",
    "gastric-antral-vascular-ectasia",
    "gastric-banding-perforated",
    "polyps",
    "ulcer",
    "varices",
)
_SURGVISDOM = ("dissection", "knot-tying", "needle-driving")


def cells_per_side(frames: int) -> int:
    """The side of the square grid that a clip's frames fill."""
    side = math.isqrt(max(frames, 1))
    if side**2 != frames:
        raise ValueError(f"{frames} frames do not fill a square grid; try {side**2} or {(side + 1) ** 2}")
    return side


@dataclass(frozen=True)
class EndoGenConfig(LabelledConfig):
    """What an EndoGen is made of. `EndoGenConfig.preset(name, **changes)` gives a named size."""

    depth: int = count(12, most=MAX_DEPTH)
    width: int = count(768)
    heads: int = count(12)
    vocab_size: int = count(16384, most=2**20)
    grid_size: int = count(32, most=MAX_GRID_SIZE)  # a clip is grid_size² tokens
    frames: int = count(16, most=4096)
    downscale: int = count(16, most=256)  # of its tokenizer: the side, in pixels, of the square that a token stands for
    codebook: str = ""  # its tokenizer's `codebook_digest`, which released files do not record
    norm_eps: float = 1e-5
    dropout: float = share(0.1, "After attention and after the feed-forward branch.")
    sgp: bool = option(True, "Ablation: without it, each frame is tokenised alone.")
    sat: bool = option(True, "Ablation: without it, no token is masked.")
    p_max: float = share(0.3, "SAT's rate of masking in the most uniform segments.")
    sat_segment: int = option(8, "Tokens in one of SAT's segments.", least=1)
    sat_rule: Literal["paper", "released"] = option("paper", "SAT as the paper states it, or as its code does it.")

    DEFAULT_PRESET: ClassVar = "B"
    PRESETS: ClassVar = {
        "tiny": {"depth": 4, "width": 128, "heads": 2},
        "B": {"depth": 12, "width": 768, "heads": 12},
        "L": {"depth": 24, "width": 1024, "heads": 16},
        "XL": {"depth": 36, "width": 1280, "heads": 20},
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % (4 * self.heads):
            raise ValueError(f"width {self.width} must be a multiple of 4 times the {self.heads} heads")
        # Without SGP, each frame needs whole tokens of its own.
        if self.grid_size * (self.downscale if self.sgp else 1) % cells_per_side(self.frames):
            raise ValueError(f"a grid of {self.grid_size} tokens a side does not split into {self.frames} frames")

    def sized(self, frames: int | None, height: int | None, width: int | None) -> Self:
        """The same model for clips of another shape. What is None stays, but one side alone sets both."""
        if frames is None and height is None and width is None:
            return self
        frames = self.frames if frames is None else frames
        sides = [side for side in (height, width) if side is not None] or [self.frame_size]
        if sides[0] != sides[-1]:
            raise ValueError(f"EndoGen's frames are square, not {width}x{height}; try {min(sides)}x{min(sides)}")
        grid_size = cells_per_side(frames) * latent_size(sides[0], sides[0], self.downscale)[0]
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
    def class_rows(self) -> Sequence[int]:
        """How many rows of the class table each attribute has, its null included. They follow one another."""
        return [null + 1 for null in self.null_labels] or [1]

    @property
    def class_names(self) -> list[tuple[str, str | None]]:
        """The attribute and the value of each row of the class table. A null's value is None."""
        return [(name, value) for name, values in self.attributes.items() for value in (*values, None)] or [("", None)]


@dataclass(frozen=True, kw_only=True)
class EndoGenRecipe(Recipe):
    init: str | None = option(
        None, "Start from a run, a model folder, a built-in name, or an EndoGen or LlamaGen file."
    )
    # It may have moved since the run began; its weights are checked.
    tokenizer: str | None = changeable(
        None, "A folder, a Hub id or a LlamaGen file.", shown="--init's, else LlamaGen's"
    )
    height: int | None = option(None, "WIDTHxHEIGHT of a frame, which is square.")
    frames: int | None = option(None, "Frames in a clip: 4, 9, 16, 25...", most=4096)
    weight_decay: float = 0.05

    BETAS: ClassVar = (0.9, 0.95)


@dataclass(frozen=True, kw_only=True)
class EndoGenSampling(GuidedSampling):
    steps: int | None = option(None, shown="one for each token")
    temperature: float = option(1.0, "0 takes the likeliest token.")
    top_k: int = option(2000, "draw among this many likeliest tokens.")
    top_p: float = option(1.0, "draw among the likeliest that hold this share.")


SPEC = ModelSpec(
    name="EndoGen",
    command="endogen",
    summary="Train EndoGen, which writes a clip's tokens one at a time.",
    config=EndoGenConfig,
    model="colofast.models:EndoGen",
    train="colofast.training:train_endogen",
    recipe=EndoGenRecipe,
    pipeline="colofast.pipelines:EndoGenPipeline",
    sampling=EndoGenSampling,
    parts=(FrozenPart("tokenizer", "tokenizer", DEFAULT_TOKENIZER, model="VQTokenizer"),),
    importer=Importer("EndoGen or LlamaGen", "tok_embeddings.weight"),
    built_in={
        "endogen-hyperkvasir": Release(_FILES + "hyperkvasir_model_0054236.pt", _HYPERKVASIR),
        "endogen-surgvisdom": Release(_FILES + "surgvisdom_model_0065324.pt", _SURGVISDOM),
    },
    resizable=True,
)

"""LlamaGen's VQ tokenizer, which gives EndoGen its tokens."""

from dataclasses import dataclass
from typing import ClassVar

from colofast.options import Recipe, option
from colofast.specs.config import MAX_LAYERS_IN_A_LEVEL, ModelConfig, count
from colofast.specs.endogen import cells_per_side
from colofast.specs.spec import Importer, ModelSpec

DEFAULT_FRAMES = 4  # the smallest mosaic that has the seams which EndoGen's have
_SMALL = {"patch_size": 4, "res_blocks": 1, "groups": 8, "latent_channels": 64, "vocab_size": 512}


@dataclass(frozen=True)
class VQTokenizerConfig(ModelConfig):
    """What a tokenizer is made of. `VQTokenizerConfig.preset(name, **changes)` gives a named size."""

    widths: tuple[int, ...] = count((128, 128, 256, 256, 512))  # of each level; each after the first halves the size
    res_blocks: int = count(2, most=MAX_LAYERS_IN_A_LEVEL)  # in each level of the encoder; the decoder has one more
    latent_channels: int = count(256)
    vocab_size: int = count(16384, "Codes in the codebook.", shown="512, or 16384 for VQ-16", most=2**20)
    code_dim: int = count(8)
    groups: int = count(32)
    # Pixels a side that become channels first, which spares small models the full-size levels.
    patch_size: int = count(1, most=256)

    DEFAULT_PRESET: ClassVar = "tiny"
    PRESETS: ClassVar = {
        "tiny": _SMALL | {"widths": (32, 64, 64)},  # a token is 16x16 pixels, as in VQ-16
        "tiny-8": _SMALL | {"widths": (32, 64)},  # 8x8, for small frames
        "VQ-16": {},
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.widths or any(width % self.groups for width in self.widths):
            raise ValueError(f"widths must be one or more multiples of the {self.groups} groups, not {self.widths}")

    @property
    def downscale(self) -> int:
        """The side, in pixels, of the square that one token stands for."""
        return self.patch_size * 2 ** (len(self.widths) - 1)


@dataclass(frozen=True, kw_only=True)
class TokenizerRecipe(Recipe):
    init: str | None = option(None, "Start from a run, a tokenizer's folder or a LlamaGen file.")
    height: int | None = option(None, "WIDTHxHEIGHT of a frame; use EndoGen's.", shown="128x128")
    frames: int | None = option(None, "Frames in a training mosaic: 1, 4, 9, 16...", shown=DEFAULT_FRAMES, most=4096)
    learning_rate: float = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        cells_per_side(self.frames or DEFAULT_FRAMES)
        if self.gradient_checkpointing:
            raise ValueError("the tokenizer has no gradient checkpointing; lower --batch-size or --frames instead")


SPEC = ModelSpec(
    name="VQTokenizer",
    command="tokenizer",
    summary="Train a small VQ tokenizer for EndoGen.",
    config=VQTokenizerConfig,
    model="colofast.models:VQTokenizer",
    train="colofast.training:train_tokenizer",
    recipe=TokenizerRecipe,
    importer=Importer("LlamaGen tokenizer", "quantize.embedding.weight"),
)

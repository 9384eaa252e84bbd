"""What a VQ tokenizer is made of."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any, Self

from torch import Tensor

from colofast.models.checks import check_limit, check_positive, preset_fields

_SMALL = {"patch_size": 4, "res_blocks": 1, "groups": 8, "latent_channels": 64, "vocab_size": 512}
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": _SMALL | {"widths": (32, 64, 64)},  # a token is 16x16 pixels, as in VQ-16
    "tiny-8": _SMALL | {"widths": (32, 64)},  # 8x8, for small frames
    "VQ-16": {},
}


@dataclass(frozen=True)
class VQTokenizerConfig:
    widths: tuple[int, ...] = (128, 128, 256, 256, 512)  # of each level; each after the first halves the size
    res_blocks: int = 2  # in each level of the encoder; the decoder has one more
    latent_channels: int = 256
    vocab_size: int = 16384
    code_dim: int = 8
    groups: int = 32
    patch_size: int = 1  # pixels a side that become channels first, which spares small models the full-size levels

    def __post_init__(self) -> None:
        object.__setattr__(self, "widths", tuple(self.widths))  # JSON gives a list
        check_positive(self, "res_blocks", "latent_channels", "vocab_size", "code_dim", "groups", "patch_size")
        check_limit("widths", self.widths)
        if not self.widths or any(not isinstance(w, int) or w < 1 or w % self.groups for w in self.widths):
            raise ValueError(f"widths must be one or more multiples of the {self.groups} groups, not {self.widths}")

    @classmethod
    def preset(cls, name: str, **overrides: Any) -> Self:
        return cls(**preset_fields(PRESETS, name) | overrides)

    @classmethod
    def of_released(cls, weights: Mapping[str, Tensor]) -> Self:
        """Read from the shapes of LlamaGen's tensors."""

        def each(pattern: str) -> list[Tensor]:
            names = (f"encoder.conv_blocks.{pattern.format(index)}.conv1.weight" for index in count())
            return [weights[name] for name in takewhile(weights.__contains__, names)]

        try:
            vocab_size, code_dim = weights["quantize.embedding.weight"].shape
            latent_channels = len(weights["encoder.conv_out.weight"])
        except KeyError as error:
            raise ValueError(f"it is not a LlamaGen tokenizer: it has no {error}") from error
        return cls(tuple(map(len, each("{}.res.0"))), len(each("0.res.{}")), latent_channels, vocab_size, code_dim)

    @property
    def downscale(self) -> int:
        """The side, in pixels, of the square that one token stands for."""
        return self.patch_size * 2 ** (len(self.widths) - 1)

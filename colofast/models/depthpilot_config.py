"""What a DepthPilot is made of."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from colofast.models.checks import check_limit, check_positive, check_shares, preset_fields

DEPTH_ENTERS_AFTER = "down_blocks.0"


def _unet(widths: tuple[int, ...], heads: tuple[int, ...], layers: int, time_width: int) -> dict[str, Any]:
    """SVD's plan at other sizes: attention at every level but the deepest."""
    attending = len(widths) - 1
    return {
        "down_block_types": ("CrossAttnDownBlockSpatioTemporal",) * attending + ("DownBlockSpatioTemporal",),
        "up_block_types": ("UpBlockSpatioTemporal",) + ("CrossAttnUpBlockSpatioTemporal",) * attending,
        "block_out_channels": widths,
        "num_attention_heads": heads,
        "layers_per_block": layers,
        "addition_time_embed_dim": time_width,
        "projection_class_embeddings_input_dim": 3 * time_width,
    }


# Without attention at the first level, where there are most pixels, a CPU trains it on pixels.
_TINY_UNET = _unet((32, 64), (1, 2), 1, 8) | {
    "down_block_types": ("DownBlockSpatioTemporal",) * 2,
    "up_block_types": ("UpBlockSpatioTemporal",) * 2,
}
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {"unet": _TINY_UNET, "depth_width": 32, "latent_size": (16, 16)},
    "small": {"unet": _unet((64, 128, 256), (1, 2, 4), 2, 64), "depth_width": 64},
    "paper": {"unet": _unet((320, 640, 1280, 1280), (5, 10, 20, 20), 2, 256)},
}


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class DepthPilotConfig:
    # Arguments of diffusers' UNetSpatioTemporalConditionModel, but for the three that the next two fields give.
    unet: Mapping[str, Any] = field(default_factory=lambda: PRESETS["paper"]["unet"])
    channels: int = 4  # of the latents; the UNet takes twice as many, the reference's latent being the rest
    embedding_width: int = 1024  # of the image encoder
    downscale: int = 8  # of the VAE; depth comes at the size of the frames
    frames: int = 16  # this and latent_size are the size it is trained at; any other runs too
    latent_size: tuple[int, int] = (32, 32)  # height, width
    reference_latent: bool = False  # True: the reference's latent is part of the input, as in plain SVD
    image_dropout: float = 0.1  # share of clips trained without their reference, so that guidance works
    depth_width: int = 256
    grid_size: int = 5  # of the KAN layers
    asd_after: tuple[str, ...] | None = None  # the UNet blocks that an ASD block follows; None is all of them
    # The paper's ablations.
    pda: bool = True  # False: depth does not enter
    asd: bool = True

    def __post_init__(self) -> None:
        # JSON gives lists; a configuration should equal itself after saving.
        object.__setattr__(self, "unet", {name: _frozen(value) for name, value in dict(self.unet).items()})
        for name in "latent_size", "asd_after":
            object.__setattr__(self, name, _frozen(getattr(self, name)))
        check_positive(self, "channels", "embedding_width", "downscale", "frames", "depth_width", "grid_size")
        for name, value in ("latent_size", self.latent_size), *self.unet.items():
            check_limit(name, value)
        if self.downscale & (self.downscale - 1):
            raise ValueError(f"downscale must be a power of two, not {self.downscale}")
        if len(self.latent_size) != 2 or min(self.latent_size) < 1:
            raise ValueError(f"latent_size must be a positive height and width, not {self.latent_size}")
        check_shares(self, "image_dropout")

    @classmethod
    def preset(cls, name: str, **overrides: Any) -> Self:
        return cls(**preset_fields(PRESETS, name) | overrides)

    @classmethod
    def of_unet(cls, settings: Mapping[str, Any], **overrides: Any) -> Self:
        """Around a UNet with this diffusers configuration."""
        own = {name: value for name, value in settings.items() if not name.startswith("_")}
        inputs, channels, width = own.pop("in_channels"), own.pop("out_channels"), own.pop("cross_attention_dim")
        if inputs != 2 * channels:
            raise ValueError(f"the UNet takes {inputs} channels and gives {channels}; SVD's takes twice as many")
        return cls(**{"unet": own, "channels": channels, "embedding_width": width} | overrides)

    @property
    def unet_settings(self) -> dict[str, Any]:
        sizes = {"in_channels": 2 * self.channels, "out_channels": self.channels}
        return {**self.unet, **sizes, "cross_attention_dim": self.embedding_width}

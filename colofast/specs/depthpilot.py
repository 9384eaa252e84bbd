"""DepthPilot: video from a depth sequence and a reference image."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from colofast.options import GuidedSampling, Recipe, changeable, check_range, option
from colofast.specs.config import DEFAULT_VAE, MAX_LAYERS_IN_A_LEVEL, MAX_WIDTH, ModelConfig, count, share
from colofast.specs.spec import FrozenPart, ModelSpec

DEFAULT_IMAGE_ENCODER = "facebook/dinov2-small"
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
_SVD_UNET = _unet((320, 640, 1280, 1280), (5, 10, 20, 20), 2, 256)


def _check_unet_setting(name: str, value: Any) -> None:
    if isinstance(value, tuple):
        for entry in value:
            _check_unet_setting(name, entry)
    elif isinstance(value, int | float):
        check_range(name, value, 0, MAX_LAYERS_IN_A_LEVEL if name.endswith("layers_per_block") else MAX_WIDTH)


@dataclass(frozen=True)
class DepthPilotConfig(ModelConfig):
    """What a DepthPilot is made of. `DepthPilotConfig.preset(name, **changes)` gives a named size."""

    # Arguments of diffusers' UNetSpatioTemporalConditionModel, but for the three that the next two fields give.
    unet: Mapping[str, Any] = field(default_factory=lambda: _SVD_UNET)
    channels: int = count(4)  # of the latents; the UNet takes twice as many, the reference's latent being the rest
    embedding_width: int = count(1024)  # of the image encoder
    downscale: int = count(8, most=256)  # of the VAE; depth comes at the size of the frames
    frames: int = count(16, most=4096)  # this and latent_size are the size it is trained at; any other runs too
    latent_size: tuple[int, int] = count((32, 32))  # height, width
    reference_latent: bool = option(False, "Start each clip from its reference, as SVD does.")
    image_dropout: float = share(0.1, "Share of clips trained without their reference, for guidance.")
    depth_width: int = count(256)
    grid_size: int = count(5, most=1024)  # of the KAN layers
    asd_after: tuple[str, ...] | None = None  # the UNet blocks that an ASD block follows; None is all of them
    pda: bool = option(True, "Ablation: without it, depth does not enter.")
    asd: bool = option(True, "Ablation: the KAN blocks.")

    patch_size: ClassVar = 1  # a UNet takes latents of any size
    DEFAULT_PRESET: ClassVar = "small"
    PRESETS: ClassVar = {
        "tiny": {"unet": _TINY_UNET, "depth_width": 32, "latent_size": (16, 16)},
        "small": {"unet": _unet((64, 128, 256), (1, 2, 4), 2, 64), "depth_width": 64},
        "paper": {"unet": _SVD_UNET},
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in dict(self.unet).items():
            _check_unet_setting(name, value)
        if self.downscale & (self.downscale - 1):
            raise ValueError(f"downscale must be a power of two, not {self.downscale}")
        if len(self.latent_size) != 2:
            raise ValueError(f"latent_size must be a height and a width, not {self.latent_size}")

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


@dataclass(frozen=True, kw_only=True)
class DepthPilotRecipe(Recipe):
    stage: Literal["1", "2", "joint"] | None = option(
        None,
        "1 trains the UNet without depth, 2 the depth encoder, gamma and ASD blocks alone, and joint all at once.",
        shown="1 without depth, 2 with --base or --init, else joint",
    )
    height: int | None = option(None, shown="as trained before, else 256x256")
    # These four may have moved since the run began; their weights are checked.
    base: str | None = changeable(None, "An SVD folder or Hub id, or a stage-1 run. Stage 2 saves an adapter for it.")
    vae: str | None = changeable(None, "A folder, a Hub id, or none for pixels.", shown="the base's, else SD's")
    image_encoder: str | None = changeable(
        None, "A folder, a Hub id, or none for colours alone.", shown=f"the base's, else {DEFAULT_IMAGE_ENCODER}"
    )
    depth_model: str | None = changeable(None, "A transformers depth estimator.", shown="the dataset's depth")
    inverse_depth: bool | None = option(None, "Larger depth values mean nearer.", shown="no, or the estimator's")
    weight_decay: float = 0.01  # the paper's

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.preset and self.base:
            raise ValueError("--base brings its own architecture; leave out --preset")
        if self.stage == "2" and not (self.base or self.init):
            raise ValueError("stage 2 freezes the UNet, so it needs a trained one; give --base, or use --stage joint")
        if self.stage == "1" and (self.model_options.get("pda") or self.depth_model):
            raise ValueError("stage 1 trains without depth; leave out --pda and --depth-model, or use --stage 2")


@dataclass(frozen=True, kw_only=True)
class DepthPilotSampling(GuidedSampling):
    steps: int = 25
    guidance: float = 3.0
    sampler: Literal["euler", "dpm++"] = option("euler", "How each step is taken.")
    depth: Path | None = option(
        None, "a folder of depth maps, a .npy or TIFF file, or a depth video.", is_private=True, is_per_clip=True
    )
    image: Path | None = option(
        None, "the reference image, or a video or folder that starts with it.", is_private=True, is_per_clip=True
    )
    depth_model: str | None = option(
        None, "an estimator, by folder or Hub id; --depth is then colour video.", is_private=True
    )
    inverse_depth: bool | None = option(None, "larger values mean nearer.", shown="no, or the estimator's")
    depth_start: int = option(0, "the first frame of --depth to use.", is_per_clip=True)


SPEC = ModelSpec(
    name="DepthPilot",
    command="depthpilot",
    summary="Train DepthPilot, which makes video from a depth sequence and a reference image.",
    config=DepthPilotConfig,
    model="colofast.models:DepthPilot",
    train="colofast.training:train_depthpilot",
    recipe=DepthPilotRecipe,
    pipeline="colofast.pipelines:DepthPilotPipeline",
    sampling=DepthPilotSampling,
    parts=(  # either of the last two that has no name is the SVD pipeline's
        FrozenPart("svd", "SVD pipeline", folders=("vae", "image_encoder", "feature_extractor")),
        FrozenPart("vae", "VAE", DEFAULT_VAE),
        FrozenPart("image_encoder", "image encoder", DEFAULT_IMAGE_ENCODER),
    ),
    follows_depth=True,
    base_part="svd",
)

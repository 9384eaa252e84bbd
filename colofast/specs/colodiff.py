"""ColoDiff: a diffusion model of labelled clips."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from colofast.options import GuidedSampling, Recipe, changeable, option
from colofast.specs.config import DEFAULT_VAE, MAX_DEPTH, LabelledConfig, count, share
from colofast.specs.spec import FrozenPart, Importer, ModelSpec

TRAIN_STEPS = 1000  # the timesteps of its noise schedule
DEMO_FOLDER = Path(__file__).resolve().parents[1] / "demo"
Prediction = Literal["noise", "v", "clean"]
Sampler = Literal["dpm++", "ddim", "ancestral"]


@dataclass(frozen=True)
class ColoDiffConfig(LabelledConfig):
    """What a ColoDiff is made of. `ColoDiffConfig.preset(name, **changes)` gives a named size."""

    depth: int = count(28, most=MAX_DEPTH)  # blocks; every second one attends across frames
    width: int = count(1024)
    heads: int = count(16)
    patch_size: int = count(2, most=256)
    channels: int = count(4)
    frames: int = count(16, most=4096)  # this and latent_size are the size it is trained at; any other runs too
    latent_size: tuple[int, int] = count((16, 16))  # height, width
    learn_variance: bool = False
    prediction: Prediction = option("noise", "What the model predicts.", shown="v for tiny and small")
    context_share: float = share(0.25, "Share of clips whose first frames are given clean.")
    max_context_frames: int = option(4, "The most frames that are given clean.", least=0)
    # So that a stream forgives its own errors.
    context_noise: int = option(0, "The highest timestep that those are noised to.", least=0, most=TRAIN_STEPS - 1)
    timestream: bool = option(True, "Ablation: without it, all blocks are spatial.")
    content_embed: bool = option(True, "Ablation: the embedding that is added to the values.")
    learn_prototypes: bool = option(True, "Ablation: without it, class codes are frozen.")

    DEFAULT_PRESET: ClassVar = "small"
    PRESETS: ClassVar = {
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % self.heads or self.width % 4:
            raise ValueError(f"width {self.width} must be a multiple of 4 and of the {self.heads} heads")
        if len(self.latent_size) != 2 or any(side % self.patch_size for side in self.latent_size):
            raise ValueError(
                f"latent_size must be two multiples of the patch size {self.patch_size}, not {self.latent_size}"
            )

    @property
    def out_channels(self) -> int:
        return self.channels * (2 if self.learn_variance else 1)


@dataclass(frozen=True, kw_only=True)
class ColoDiffRecipe(Recipe):
    init: str | None = option(None, "Start from a run, a model folder, or a Latte or Endora file.")
    num_heads: int | None = option(None, "Attention heads of a Latte or Endora file of an unusual width.", least=1)
    # It may have moved since the run began; its weights are checked.
    vae: str | None = changeable(None, "A folder, a Hub id, or none for pixels.", shown="--init's, else SD's")


@dataclass(frozen=True, kw_only=True)
class ColoDiffSampling(GuidedSampling):
    steps: int = 10
    sampler: Sampler = option("dpm++", "How each step is taken.")


SPEC = ModelSpec(
    name="ColoDiff",
    command="colodiff",
    summary="Train ColoDiff, a diffusion model of labelled clips.",
    config=ColoDiffConfig,
    model="colofast.models:ColoDiff",
    train="colofast.training:train_colodiff",
    recipe=ColoDiffRecipe,
    pipeline="colofast.pipelines:ColoDiffPipeline",
    sampling=ColoDiffSampling,
    parts=(FrozenPart("vae", "VAE", DEFAULT_VAE),),
    importer=Importer("Latte or Endora", "x_embedder.proj.weight", ("num_heads",)),
    built_in={"demo": DEMO_FOLDER},
    streams=True,
    fp8=True,
)

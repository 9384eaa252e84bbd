"""What `colofast generate` is asked to do: how to sample, and whether to write clips or a dataset."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from colofast.options.declaring import Options, option, options_of


@dataclass(frozen=True, kw_only=True)
class Sampling(Options):
    """Each model adds its own fields. Its pipeline takes them as arguments, with these defaults, and checks them."""

    def arguments(self) -> dict[str, Any]:
        return {each.argument or name: getattr(self, name) for name, each in options_of(type(self)).items()}


@dataclass(frozen=True, kw_only=True)
class GuidedSampling(Sampling):
    steps: int | None = option(None, "Denoising steps.", argument="num_inference_steps")
    guidance: float = option(1.0, "Above 1, follows the label or image harder.", argument="guidance_scale")


@dataclass(frozen=True, kw_only=True)
class ClipOptions(Options):
    clips: int = option(1, "Clips to make in one batch, from seeds in a row.", least=1, most=1024)
    side_by_side: bool = option(False, "Show the depth to the left of the video.")


@dataclass(frozen=True, kw_only=True)
class DatasetOptions(Options):
    per_class: int | None = option(None, "Write a dataset, with this many clips of each class.", least=1)
    balance: Path | None = option(None, "Write a dataset that brings each class of this one level with its largest.")
    source: Path | None = option(
        None, "Dataset: real clips that give --per-class its classes, and DepthPilot its depth."
    )
    by: list[str] | None = option(None, "Dataset: an attribute whose values are the classes; repeat it.", shown="all")
    batch_size: int = option(8, "Dataset: clips that a process makes at once.", least=1, most=1024)
    lossless: bool = option(False, "Dataset: store PNG frames, not mp4 files.")
    copy_check: bool = option(True, "Dataset: replace clips that copy the training data, if that is at hand.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.balance and (self.per_class or self.source):
            raise ValueError("--balance sets the classes and their counts itself; leave out --per-class and --source")

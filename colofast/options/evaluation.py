"""What an evaluation is asked to do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from colofast.options.declaring import option
from colofast.options.reading import ReadingOptions


@dataclass(frozen=True)
class Preset:
    """The size of the networks that are trained here."""

    longest_side: int  # larger clips are shrunk to this
    classifier_width: int
    classifier_depth: int
    segmenter_width: int
    steps: int


PRESETS = {"tiny": Preset(64, 16, 1, 8, steps=300), "base": Preset(128, 64, 2, 32, steps=3000)}


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions(ReadingOptions):
    """How the real clips are read, the holdout included, defaults to what the generator's run recorded."""

    holdout: float | None = option(None, "Share of groups that train held out.", shown="as recorded")
    height: int | None = option(None, "WIDTHxHEIGHT to score at.", shown="the synthetic clips'")
    frames: int | None = option(None, "Frames of each clip to score.", shown="up to 16")
    frame_interval: int = option(1, "Use every Nth real frame.", shown="as recorded")
    stills: bool = False
    frame_network: str = option(
        "inception", "inception (FID, IS and LPIPS), small (trained here), a transformers model, or none."
    )
    i3d: Path | str | None = option(None, "StyleGAN-V's i3d_torchscript.pt, for FVD. TorchScript can run code.")
    videomae: Path | str | None = option(None, "vit_g_hybrid_pt_1200e_ssv2_ft.pth, for CD-FVD.")
    video_network: str = option("none", "Another: small (trained here) or a transformers model.")
    copy_check: bool = option(True, "Look for real frames in the synthetic clips.")
    show_real: bool = option(False, "Put real video and names in the report.")
    downstream: bool = option(False, "Train a classifier and a segmenter with and without synthetic clips.")
    trust_holdout: bool = option(False, "Vouch that a generator with no record never saw held-out patients.")
    preset: Literal["tiny", "base"] = option("base", "The size of the downstream networks.")
    seeds: int = option(3, "How often each downstream network is trained.", least=2, most=100)
    steps: int | None = option(None, "For each network trained here.", shown="base 3000, tiny 300", least=1, most=10**7)
    seed: int = option(0, "Seeds the halves, the pairs and the networks trained here.", least=0, most=2**31)

    def __post_init__(self) -> None:
        super().__post_init__()
        for path in filter(None, (self.i3d, self.videomae)):
            if not Path(path).is_file():
                raise ValueError(f"{path} is not a file; the video networks are never downloaded for you")

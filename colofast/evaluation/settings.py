"""What an evaluation is asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from colofast.data.framing import check_framing

MAX_FRAMES, MAX_SIDE, MAX_SEEDS = 256, 4096, 100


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
class Settings:
    """The options of `colofast evaluate`. The networks are "small", "none", or a transformers folder or Hub id."""

    holdout: float | None = None  # as the generator was trained; see `colofast.data.hold_out`
    height: int | None = None
    width: int | None = None
    frames: int | None = None
    frame_interval: int = 1  # of the real clips
    # How the real clips are found and cropped. `evaluate` takes these, and the two above, from the record.
    labels: str | Path | None = None
    layout: str = "auto"
    attributes: Sequence[str] = ()
    patient: str | None = None
    stills: bool = False
    crop: str = "auto"
    screen: str | None = None
    clean: bool = True
    frame_network: str = "inception"
    video_network: str = "none"
    i3d: str | Path | None = None
    videomae: str | Path | None = None
    copy_check: bool = True
    show_real: bool = False
    downstream: bool = False
    trust_holdout: bool = False
    preset: str = "base"  # of the downstream networks
    seeds: int = 3
    steps: int | None = None  # of each network that is trained here
    seed: int = 0

    def __post_init__(self) -> None:
        check_framing(self.crop, self.clean, self.screen)
        if self.preset not in PRESETS:
            raise ValueError(f"there is no preset {self.preset!r}; use {' or '.join(PRESETS)}")
        if (self.height is None) != (self.width is None):
            raise ValueError("give both height and width, or neither")
        limits = {"height": (1, MAX_SIDE), "width": (1, MAX_SIDE), "frames": (1, MAX_FRAMES), "seeds": (2, MAX_SEEDS)}
        limits |= {"frame_interval": (1, 10_000), "steps": (1, 10**7), "seed": (0, 2**31)}
        for name, (least, most) in limits.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise ValueError(f"{name.replace('_', ' ')} must be from {least} to {most}, got {value}")
        for path in filter(None, (self.i3d, self.videomae)):
            if not Path(path).is_file():
                raise ValueError(f"{path} is not a file; the video networks are never downloaded for you")

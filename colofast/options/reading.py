"""How recordings are found, labelled and cropped, for every job that reads them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from colofast.options.declaring import Options, option

MAX_SIDE, MAX_FRAMES = 4096, 256  # of a clip
DEFAULT_FPS = 8.0
MANUAL_CROP = re.compile(r"([1-9]\d*)x([1-9]\d*)\+(\d+)\+(\d+)")
Layout = Literal["auto", "plain"]  # plain is class folders or a label table, and nothing else


@dataclass(frozen=True, kw_only=True)
class ReadingOptions(Options):
    height: int | None = option(None, "WIDTHxHEIGHT.", least=1, most=MAX_SIDE)  # with the width, it is `--size`
    width: int | None = option(None, least=1, most=MAX_SIDE)
    frames: int | None = option(None, "Frames in a clip.", least=1, most=MAX_FRAMES)
    frame_interval: int = option(1, "Use every Nth frame of the source.", least=1, most=10_000)
    crop: str = option("auto", "auto: the field of view; none: the centre; or WxH+LEFT+TOP.")
    clean: bool = option(True, "Crop, deinterlace, screen, and split at cuts.")
    screen: Literal["all", "text", "outside", "none"] | None = option(
        None, "Leave out frames with text, frames from outside the body, or both.", shown="all"
    )
    labels: Path | str | None = option(
        None, "A label table, CSV or .xlsx.", shown="the one in the folder", may_change=True
    )
    layout: Layout = option("auto", "plain recognises no public dataset's layout.")
    attributes: str | Sequence[str] | None = option(
        None, "The only columns that are classes, such as finding,modality."
    )
    patient: str | None = option(None, "The patient's column, folder for each first folder, or none.", shown="found")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.height is None) != (self.width is None):
            raise ValueError("give both height and width, or neither")
        if self.crop != "auto" and not self.clean:
            raise ValueError("--no-clean takes the centre of every frame; leave out --crop")
        if self.crop not in ("auto", "none") and not MANUAL_CROP.fullmatch(self.crop):
            raise ValueError(
                f"cannot read the crop {self.crop!r}; use auto, none, or WIDTHxHEIGHT+LEFT+TOP like 480x480+200+48"
            )

    def for_opening(self) -> dict[str, Any]:
        """The arguments of `colofast.data.open_dataset`."""
        names = self.attributes.split(",") if isinstance(self.attributes, str) else self.attributes or ()
        attributes = tuple(name.strip().lower() for name in names if name)
        return {"labels": self.labels, "layout": self.layout, "attributes": attributes, "patient": self.patient}


@dataclass(frozen=True, kw_only=True)
class PrepareOptions(ReadingOptions):
    height: int | None = option(None, shown="256x256, or a dataset's own")
    frames: int | None = option(None, shown="16, or a dataset's own")
    fps: float | None = option(None, "Of folders of frames, which have none of their own.", shown="the videos', else 8")
    lossless: bool = option(False, "Store PNG frames, not mp4 files.")
    val: float | None = option(None, "Share of groups to validate on.", shown="0.1")
    test: float | None = option(None, "Share of groups to test on.", shown="0.2")
    masks: Path | str | None = option(None, "A folder with a folder of masks for each video.")
    depth: Path | str | None = option(None, "A folder with a folder or .npy of depth for each video.")
    inverse_depth: bool | None = option(None, "In the depth, larger is nearer.", shown="no")
    workers: int | None = option(None, "Videos at once.", shown="the cores, up to 16", least=1, most=256)

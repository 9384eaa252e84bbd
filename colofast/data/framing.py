"""From a recording to the frames that a model sees. `prepare` and `train` both read clips through this."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from colofast.data.blank import without_blanks
from colofast.data.field_of_view import Box, find_field_of_view
from colofast.data.finding import as_text
from colofast.data.reading import UnusableClip, decoded_frames, fit_frame, folder_images, open_video, read_frames
from colofast.data.survey import is_synthetic, survey

if TYPE_CHECKING:
    from av import VideoFrame
    from av.filter import Graph

_MANUAL_CROP = re.compile(r"([1-9]\d*)x([1-9]\d*)\+(\d+)\+(\d+)")


def check_crop(crop: str, clean: bool) -> None:
    if crop != "auto" and not clean:
        raise ValueError("--no-clean takes the centre of every frame; leave out --crop")
    if crop not in ("auto", "none") and not _MANUAL_CROP.fullmatch(crop):
        raise ValueError(f"cannot read the crop {crop!r}; use auto, none, or WIDTHxHEIGHT+LEFT+TOP like 480x480+200+48")


@dataclass(frozen=True)
class Framing:
    height: int
    width: int
    frame_interval: int = 1
    clean: bool = True  # crop, deinterlace and skip blank frames; without it, the centre of every frame is taken
    crop: str = "auto"  # the field of view, "none" for the centre, or "WIDTHxHEIGHT+LEFT+TOP"


class FramedClip:
    """One clip under a framing. Making it surveys the clip, and each pass over it holds a frame or two at a time."""

    def __init__(self, path: Path, framing: Framing) -> None:
        self.path, self.framing = path, framing
        self.synthetic = is_synthetic(path)
        self.clean = framing.clean and not (self.synthetic and framing.crop in ("auto", "none"))
        self.warnings: list[str] = []
        self.source_frames = 0  # as far as it has been read
        self.box, self.size, self._interlaced = Box(), (0, 0), False  # the size is the source's (width, height)
        if self.clean:
            self._find_crop()

    def frames(self, *, for_encoder: bool = False) -> Iterator[tuple[int, Any]]:
        """Yields each frame that is kept, as uint8 (height, width, 3), after its number in the source.

        With `for_encoder`, a video's frames may be PyAV's in yuv420p, which saves converting them twice.
        """
        if not self.clean:
            return self._kept(read_frames(self.path), self._centre)
        if self.path.is_dir():
            left, _, right, _ = self.box.in_pixels(*self.size)
            shrink = 1 if self._interlaced else max((right - left) / self.framing.width, 1)  # it would blend the fields
            return without_blanks(self._kept(folder_images(self.path, shrink), self._cropped))
        return without_blanks(self._filtered("yuv420p" if for_encoder else "rgb24"))

    def annotated(self, frames: Iterable[tuple[int, Any]], maps: Iterable[np.ndarray], source: Path) -> Iterator[tuple]:
        """Adds to each of `frames` its (H, W) map, cropped alike. `maps` has one for every frame of the source."""
        remaining, taken = iter(maps), 0
        for item in frames:
            values = next(itertools.islice(remaining, item[0] - taken, None), None)
            if values is None:
                raise UnusableClip(f"{source} ends before frame {item[0] + 1} of {self.path}; each frame needs a map")
            taken = item[0] + 1
            yield *item, self._cropped_map(values, source)
        if (count := taken + sum(1 for _ in remaining)) != self.source_frames:
            raise UnusableClip(f"{source} has {count} maps, but {self.path} has {self.source_frames} frames")

    def _find_crop(self) -> None:
        found, crop = survey(self.path), self.framing.crop
        if not found.samples:
            raise UnusableClip(f"{self.path} holds only blank frames")
        self.size, self._interlaced = (found.width, found.height), found.interlaced
        if crop == "auto":
            self.box, has_marks = find_field_of_view(np.stack(found.samples), self._aspect)
            if has_marks:
                self.warnings.append(
                    f"{as_text(str(self.path))} has fixed marks, perhaps text, in the middle of the picture, which "
                    "stay in; look at it, and use --crop if they identify anyone"
                )
            return
        if manual := _MANUAL_CROP.fullmatch(crop):
            width, height, left, top = map(int, manual.groups())
            self.box = Box(*np.divide([left, top, left + width, top + height], self.size * 2).tolist())
            if max(self.box) > 1:
                raise UnusableClip(f"the crop {crop} reaches outside {self.path}, of {found.width}x{found.height}")
        self.box = self.box.centred(self._aspect)

    @property
    def _aspect(self) -> float:
        return self.framing.width / self.framing.height * self.size[1] / self.size[0]

    def _kept(self, frames: Iterable[Any], fit: Callable[[Any], Any]) -> Iterator[tuple[int, Any]]:
        for number, frame in enumerate(frames):
            self.source_frames = number + 1
            if number % self.framing.frame_interval == 0:
                yield number, fit(frame)

    def _centre(self, frame: np.ndarray) -> np.ndarray:
        self.size = frame.shape[1], frame.shape[0]
        self.box = Box().centred(self._aspect)
        return fit_frame(frame, self.framing.height, self.framing.width)

    def _cropped(self, image: Image.Image) -> np.ndarray:
        field = Image.fromarray(np.asarray(image)[::2]) if self._interlaced else image
        left, top, right, bottom = map(round, self.box.in_pixels(*field.size))
        inside = field.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
        size = self.framing.width, self.framing.height
        return np.asarray(inside.resize(size, Image.Resampling.BICUBIC, reducing_gap=1.5))

    def _cropped_map(self, values: np.ndarray, source: Path) -> np.ndarray:
        """Values are picked, not blended, so masks stay masks and invalid depth does not spread."""
        height, width = values.shape
        if abs(width / height * self.size[1] / self.size[0] - 1) > 0.1:
            raise UnusableClip(f"{source} is {width}x{height}, unlike {self.path}, of {self.size[0]}x{self.size[1]}")
        left, top, right, bottom = self.box.in_pixels(width, height)
        rows, columns = (
            (start + (np.arange(count) + 0.5) * (end - start) / count).astype(int)
            for start, end, count in ((top, bottom, self.framing.height), (left, right, self.framing.width))
        )
        return values[rows[:, None], columns]

    def _filtered(self, pixel_format: str) -> Iterator[tuple[int, Any]]:
        """Crops and scales in the video's own format, so that no frame is converted at its full size."""
        graphs: dict[tuple[int, int, str], Graph] = {}

        def fit(frame: "VideoFrame") -> "VideoFrame | np.ndarray":
            if (kind := (frame.width, frame.height, frame.format.name)) not in graphs:
                if any(abs(width / height * frame.height / frame.width - 1) > 0.01 for width, height, _ in graphs):
                    raise UnusableClip(f"{self.path} changes its proportions part-way; cut it in two there")
                graphs[kind] = self._graph(frame, pixel_format)
            graphs[kind].vpush(frame)
            fitted = graphs[kind].vpull()
            return fitted.to_ndarray() if pixel_format == "rgb24" else fitted

        with open_video(self.path) as stream:
            yield from self._kept(decoded_frames(stream, self.path), fit)

    def _graph(self, frame: "VideoFrame", pixel_format: str) -> "Graph":
        from av.filter import Graph

        turns = round(frame.rotation / 90) % 4
        box, size = self.box, (self.framing.width, self.framing.height)
        for _ in range(turns):  # back to how the frame is stored
            box, size = Box(1 - box.bottom, box.left, 1 - box.top, box.right), size[::-1]
        source = f"{frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/25"
        crop = f"iw*{box.right - box.left:f}:ih*{box.bottom - box.top:f}:iw*{box.left:f}:ih*{box.top:f}:exact=1"
        filters = [
            ("buffer", f"video_size={source}:colorspace={frame.colorspace}:range={frame.color_range}"),
            *[("field", "top")] * self._interlaced,  # one moment, where both fields would show two
            ("crop", crop),
            ("scale", f"{size[0]}:{size[1]}:flags=bicubic"),
            ("format", pixel_format),
            *[("transpose", "cclock")] * turns,
            ("buffersink", None),
        ]
        graph = Graph()
        graph.threads = 1  # clips are worked on side by side instead
        graph.link_nodes(*(graph.add(name, arguments) for name, arguments in filters)).configure()
        return graph

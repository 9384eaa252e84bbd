"""From a recording to the frames that a model sees. `prepare` and `train` both read clips through this."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from colofast.data.blank import without_blanks
from colofast.data.field_of_view import Box, find_field_of_view
from colofast.data.fitting import VideoFitter
from colofast.data.labels import Span
from colofast.data.reading import (
    UnusableClip,
    clip_files,
    fit_frame,
    folder_images,
    is_video,
    numbered_frames,
    open_video,
    upright_pixels,
)
from colofast.data.scenes import cuts_by_name, with_cuts
from colofast.data.screening import RUN_FRAMES, Dropped, note_dropped, screen_run
from colofast.data.survey import is_synthetic, remembered_survey, survey
from colofast.options import MANUAL_CROP

_LEAST_SCENE = 32  # pixels; a smaller picture has too little detail to follow
Item = TypeVar("Item", bound=tuple)
_LEAST_VIEW, _MOST_VIEW = 256, 400  # frames are screened with about as many pixels as squares of these sides have


@dataclass(frozen=True)
class Framing:
    height: int
    width: int
    frame_interval: int = 1
    clean: bool = True  # crop, deinterlace and skip blank frames; without it, the centre of every frame is taken
    crop: str = "auto"  # the field of view, "none" for the centre, or "WIDTHxHEIGHT+LEFT+TOP"
    # Prepared clips are named by a hash of the repr, and these two are added to it apart.
    screen: str = field(default="none", repr=False)  # which frames are left out; see `ReadingOptions.screen`
    scenes: bool = field(default=False, repr=False)  # look for cuts


class FramedClip:
    """One clip under a framing. Making it surveys the clip, and each pass over it holds a second or so at a time."""

    def __init__(self, path: Path, framing: Framing, span: Span | None = None) -> None:
        self.path, self.framing, self.span = path, framing, span
        self.synthetic = is_synthetic(path)
        self.clean = framing.clean and not (self.synthetic and framing.crop in ("auto", "none"))
        self.box, self.size, self._interlaced = Box(), (0, 0), False  # the size is the source's (width, height)
        # These describe the last pass, as far as it has come.
        self.source_frames = self.frames_taken = 0  # the second counts those in the span and at the interval
        self.dropped: list[Dropped] = []
        self._cuts: set[int] = set()
        if self.clean:
            self._find_crop()

    def frames(self, *, for_encoder: bool = False) -> Iterator[tuple[int, Any]]:
        """Yields each frame that is kept, as uint8 (height, width, 3), after its number in the source.

        With `for_encoder`, a video's frames may be PyAV's in yuv420p, which saves converting them twice.
        """
        self.frames_taken, self.dropped, self._cuts = 0, [], set()
        screen, scenes = ("none", False) if self.synthetic else (self.framing.screen, self.framing.scenes)
        items = self._fitted("yuv420p" if for_encoder else "rgb24", with_view=scenes or screen != "none")
        # Dim tissue can be as black as a title. Where text is looked for, that need not be told by blackness.
        items = without_blanks(items, 0.95 if screen in ("all", "text") else 0.8) if self.clean else items
        items = self._noting_cuts(items) if scenes else items
        return ((item[0], item[1]) for item in (items if screen == "none" else self._screened(items, screen)))

    def runs(self, items: Iterable[Item], most: int) -> Iterator[list[Item]]:
        """Up to `most` items at a time, each led by its frame's number, and never across a gap or a cut."""
        run: list[Item] = []
        for item in items:
            if run and not self.follows(run[-1][0], item[0]):
                yield run
                run = []
            run.append(item)
            if len(run) == most:
                yield run
                run = []
        if run:
            yield run

    def follows(self, number: int, later: int) -> bool:
        return later == number + self.framing.frame_interval and later not in self._cuts

    def annotated(self, frames: Iterable[tuple[int, Any]], maps: Iterable[np.ndarray], source: Path) -> Iterator[tuple]:
        """Adds to each of `frames` its (H, W) map, cropped alike. `maps` has one for every frame of the source."""
        remaining, taken = iter(maps), 0
        for item in frames:
            values = next(itertools.islice(remaining, item[0] - taken, None), None)
            if values is None:
                raise UnusableClip(f"{source} ends before frame {item[0] + 1} of {self.path}; each frame needs a map")
            taken = item[0] + 1
            yield *item, self._cropped_map(values, source)
        if not self.span and (count := taken + sum(1 for _ in remaining)) != self.source_frames:
            raise UnusableClip(f"{source} has {count} maps, but {self.path} has {self.source_frames} frames")

    def _find_crop(self) -> None:
        found, crop = (remembered_survey if self.span else survey)(self.path), self.framing.crop
        if not found.samples:
            raise UnusableClip(f"{self.path} holds only blank frames")
        self.size, self._interlaced = (found.width, found.height), found.interlaced
        if crop == "auto":
            self.box = find_field_of_view(np.stack(found.samples), self._aspect)
            return
        if manual := MANUAL_CROP.fullmatch(crop):
            width, height, left, top = map(int, manual.groups())
            self.box = Box(*np.divide([left, top, left + width, top + height], self.size * 2).tolist())
            if max(self.box) > 1:
                raise UnusableClip(f"the crop {crop} reaches outside {self.path}, of {found.width}x{found.height}")
        self.box = self.box.centred(self._aspect)

    @property
    def _aspect(self) -> float:
        return self.framing.width / self.framing.height * self.size[1] / self.size[0]

    def _fitted(self, pixel_format: str, with_view: bool) -> Iterator[tuple]:
        """Each frame's number, the frame, and the view of it that is screened, which may be the frame itself."""
        size = self.framing.width, self.framing.height
        view = self._view_size() if with_view and self.clean else size
        if not is_video(self.path):
            first, end = (int(self.span.start), int(self.span.end)) if self.span else (0, None)
            left, _, right, _ = self.box.in_pixels(*self.size)
            # Shrinking would blend the fields.
            shrink = max((right - left) / max(size[0], view[0]), 1) if self.clean and not self._interlaced else 1
            images = enumerate(folder_images(self.path, shrink, slice(first, end)), first)
            fit = self._cropped if self.clean else lambda image, _: self._centre(np.asarray(image))
            yield from self._taken(
                images, lambda image: fit(image, size), None if view == size else lambda image: fit(image, view)
            )
            return
        with open_video(self.path) as stream:
            frames = numbered_frames(stream, self.path, self.span and self.span[:2])
            if not self.clean:
                yield from self._taken(frames, lambda frame: self._centre(upright_pixels(frame, stream)), None)
                return
            own = VideoFitter(self.path, self.box, size, self._interlaced, pixel_format)
            viewer = VideoFitter(self.path, self.box, view, self._interlaced, "rgb24")
            yield from self._taken(
                frames, own, viewer if with_view and (view, "rgb24") != (size, pixel_format) else None
            )

    def _taken(self, frames: Iterable[tuple[int, Any]], fit: Callable, view: Callable | None) -> Iterator[tuple]:
        for number, frame in frames:
            self.source_frames = number + 1
            if number % self.framing.frame_interval == 0:
                self.frames_taken += 1
                yield number, (fitted := fit(frame)), view(frame) if view else fitted
        if not self.source_frames:
            raise UnusableClip(f"{self.path} holds no frames; a clip is a video or a folder of PNG or JPEG frames")

    def _view_size(self) -> tuple[int, int]:
        """Large enough to show a face or a name that a small output would still hint at, but never enlarged."""
        width, height = self.framing.width, self.framing.height
        side = (width * height) ** 0.5
        left, _, right, _ = self.box.in_pixels(*self.size)
        scale = min(min(max(side, _LEAST_VIEW), _MOST_VIEW) / side, (right - left) / width)
        return max(round(width * scale), 1), max(round(height * scale), 1)

    def _noting_cuts(self, items: Iterable[tuple]) -> Iterator[tuple]:
        interval, is_folder = self.framing.frame_interval, self.path.is_dir()
        self._cuts = {-(-number // interval) * interval for number in cuts_by_name(clip_files(self.path))}
        for item, is_cut in with_cuts(items, lambda item: item[2], may_hold_several=is_folder):
            if is_cut and min(self.size) >= _LEAST_SCENE:
                self._cuts.add(item[0])
            yield item

    def _screened(self, items: Iterable[tuple], screen: str) -> Iterator[tuple]:
        for run in self.runs(items, RUN_FRAMES):
            for item, reason in zip(run, screen_run([item[2] for item in run], screen), strict=True):
                if reason:
                    note_dropped(self.dropped, item[0], self.framing.frame_interval, reason)
                else:
                    yield item

    def _centre(self, frame: np.ndarray) -> np.ndarray:
        self.size = frame.shape[1], frame.shape[0]
        self.box = Box().centred(self._aspect)
        return fit_frame(frame, self.framing.height, self.framing.width)

    def _cropped(self, image: Image.Image, size: tuple[int, int]) -> np.ndarray:
        field = Image.fromarray(np.asarray(image)[::2]) if self._interlaced else image
        left, top, right, bottom = map(round, self.box.in_pixels(*field.size))
        inside = field.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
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

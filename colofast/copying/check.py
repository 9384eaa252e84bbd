"""The copy check: is any synthetic frame closer to a real one than other patients' frames ever are?"""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from colofast.copying.index import Frame, FrameIndex, Nearest
from colofast.copying.landmarks import find_landmarks, miniature
from colofast.data import Clip, Dataset, read_frames
from colofast.data.field_of_view import Box
from colofast.data.framing import FramedClip, Framing
from colofast.data.labels import Span
from colofast.data.reading import UnusableClip, folder_images, is_video, numbered_frames, open_video, upright_pixels
from colofast.progress import progress_bar
from colofast.workers import map_in_threads

NO_PROOF = (
    "A clip that is not flagged may still reveal a patient. "
    "The check finds frames that repeat a real frame, also re-encoded, resized, "
    "recoloured, mirrored, turned, shifted or cropped. It can miss one that is warped or blended with others, and a "
    "patient can be recognisable in a frame that copies nothing."
)
# Re-encoded and blurred copies lie well below this distance, and unrelated frames well above. Without it, one
# recording that is filed under two patients would pull the threshold to zero, and no copy would be flagged.
DUPLICATE = 0.15
# The nearest of a few controls overstates how near another patient can come: with no margin, 100 controls leave a new
# patient's clip a 2% chance of a flag, and 20 leave it 9%.
_MARGIN = 0.85
_UNRELATED = 0.3  # the most that the threshold may be, however far the controls are
_ENOUGH_CONTROLS, _CONTROL_FRAMES = 200, 16
_STILL = 1.0  # mean levels by which a miniature must differ from the last that was used


@dataclass(frozen=True)
class Match:
    """A clip, and the real clip that has the frame nearest to any of its own. Frames count from 0."""

    video: str
    frame: int
    nearest: str
    nearest_frame: int
    nearest_is_held_out: bool
    distance: float  # 1 - correlation: 0 for the same picture, 1 where no frame is like it at all


@dataclass(frozen=True)
class CopyCheck:
    threshold: float
    matches: list[Match]  # of the synthetic clips, in their dataset's order
    controls: list[Match]  # of real clips, among other groups' clips
    unchecked: list[str]  # clips of either set that could not be read to their end

    def flags(self, match: Match) -> bool:
        return match.distance < self.threshold

    @property
    def flagged(self) -> list[Match]:
        return [match for match in self.matches if self.flags(match)]

    @property
    def duplicates(self) -> list[Match]:
        """Real clips that share a picture with a clip of another group."""
        return [match for match in self.controls if match.distance < DUPLICATE]


class CopyFinder:
    """Indexes every frame of `real`, which `framing` says how training cropped. Close it when it is done with.

    Clips outside `training` are searched too, since a generator may have seen more than its user remembers.
    """

    def __init__(self, real: Dataset, training: Iterable[Clip], framing: Framing, progress: bool = False) -> None:
        self._real, self._framing, self._progress = real, framing, progress
        self._trained_on = {clip.video for clip in training}
        self._recordings = list({clip.video: clip for clip in real.clips}.values())
        self._groups = {group: number for number, group in enumerate({clip.group: 0 for clip in real.clips})}
        self._unreadable: list[str] = []
        controls = {clip.video: list[Frame]() for clip in _controls(self._recordings, self._trained_on)}
        self._index = FrameIndex(self._real_frames(controls))

        def as_control(clip: Clip) -> Match:
            return self._match(clip.video, self._index.nearest(controls[clip.video], self._groups[clip.group]))

        self._controls = list(map_in_threads(as_control, [clip for clip in self._recordings if clip.video in controls]))
        nearest = min((match.distance for match in self._controls if match.distance >= DUPLICATE), default=0.0)
        self._threshold = min(max(_MARGIN * nearest, DUPLICATE), _UNRELATED)

    def close(self) -> None:
        self._index.close()

    def check(self, root: Path, videos: Sequence[str]) -> CopyCheck:
        def find(video: str) -> tuple[Match | None, bool]:
            damaged: list[str] = []
            nearest = self._index.nearest(_frames(enumerate(_readable(root, video, damaged)), Box()))
            is_empty = bool(damaged) and not list(islice(_readable(root, video, []), 1))
            return None if is_empty else self._match(video, nearest), bool(damaged)

        matches, unchecked = [], []
        with progress_bar("Looking for copies", len(videos), show=self._progress) as step:
            for video, (match, is_damaged) in zip(videos, map_in_threads(find, videos), strict=True):
                matches += [match] if match else []
                unchecked += [video] * is_damaged
                step()
        return CopyCheck(self._threshold, matches, self._controls, unchecked + sorted(set(self._unreadable)))

    def _real_frames(self, controls: dict[str, list[Frame]]) -> Iterator[tuple[int, int, Frame]]:
        """Also gives each of `controls` the frames at its middle."""

        spans = defaultdict(list)
        for clip in self._real.clips:
            spans[clip.video].append(clip.span)

        def views_of(clip: Clip) -> list[list[Frame]]:
            path, own = self._real.path(clip), spans[clip.video]
            return [
                [frame for span in own for frame in _frames(self._numbered(clip.video, path, span), box)]
                for box in _views(path, self._framing)
            ]

        with progress_bar("Indexing real clips", len(self._recordings), show=self._progress) as step:
            for number, views in enumerate(map_in_threads(views_of, self._recordings)):
                clip = self._recordings[number]
                if clip.video in controls:
                    controls[clip.video] = views[0][max(len(views[0]) - _CONTROL_FRAMES, 0) // 2 :][:_CONTROL_FRAMES]
                yield from ((number, self._groups[clip.group], frame) for view in views for frame in view)
                step()

    def _numbered(self, video: str, path: Path, span: Span | None) -> Iterator[tuple[int, np.ndarray]]:
        if span is None:
            yield from enumerate(_readable(self._real.root, video, self._unreadable))
            return
        try:
            if is_video(path):
                with open_video(path) as stream:
                    frames = numbered_frames(stream, path, span[:2])
                    yield from ((number, upright_pixels(frame, stream, "gray")) for number, frame in frames)
            else:
                images = folder_images(path, part=slice(int(span.start), int(span.end)))
                yield from enumerate(map(np.asarray, images), int(span.start))
        except UnusableClip:
            self._unreadable.append(video)

    def _match(self, video: str, found: Nearest) -> Match:
        nearest = self._recordings[found.recording].video
        return Match(video, found.frame, nearest, found.real_frame, nearest not in self._trained_on, found.distance)


def check_copies(
    real: Dataset,
    synthetic: Dataset,
    training: Iterable[Clip],
    framing: Framing | None = None,
    *,
    progress: bool = False,
) -> CopyCheck:
    """Compares every frame of `synthetic` with `real`, of whose frames training saw the centre by default."""
    # A file that the label table lacks is shared with its folder all the same.
    strays = (video for video in synthetic.left_out if (synthetic.root / video).exists())
    videos = list(dict.fromkeys([*(clip.video for clip in synthetic.clips), *strays]))
    first = next((frame for video in videos for frame in _readable(synthetic.root, video, [])), None)
    if first is None:
        raise ValueError(f"cannot read the clips in {synthetic.root}; generate them again")
    with closing(
        CopyFinder(real, training, framing or Framing(len(first), first.shape[1], clean=False), progress)
    ) as finder:
        return finder.check(synthetic.root, videos)


def _readable(root: Path, video: str, damaged: list[str]) -> Iterator[np.ndarray]:
    """A clip's frames, grey or RGB, as far as they can be read. If that is not to the end, it is added to `damaged`."""
    try:
        yield from read_frames(root / video, "gray")
    except UnusableClip:
        damaged.append(video)


def _frames(frames: Iterable[tuple[int, np.ndarray]], box: Box) -> Iterator[Frame]:
    """Those that differ from the one before."""
    last = None
    for number, frame in frames:
        left, top, right, bottom = map(round, box.in_pixels(frame.shape[1], frame.shape[0]))
        grey = miniature(frame[top : max(bottom, top + 1), left : max(right, left + 1)])
        if last is None or last.shape != grey.shape or np.abs(grey.astype(np.int16) - last).mean() > _STILL:
            last = grey
            yield Frame(number, grey, find_landmarks(grey))


def _views(path: Path, framing: Framing) -> list[Box]:
    """What a copy may show of a real frame: what training saw of it, and all of it if that is much more."""
    seen = Box()
    with suppress(UnusableClip):
        if (framed := FramedClip(path, framing)).clean:
            seen = framed.box
        else:
            height, width = next(read_frames(path, "gray")).shape[:2]
            seen = Box().centred(framing.width / framing.height * height / width)
    return [seen] if (seen.right - seen.left) * (seen.bottom - seen.top) > 0.85 else [seen, Box()]


def _controls(clips: Sequence[Clip], trained_on: set[str]) -> list[Clip]:
    """The held-out clips. Where they are few, training clips join them, each held out with its group in turn."""
    if len({clip.group for clip in clips}) < 2:
        return []
    held_out = [clip for clip in clips if clip.video not in trained_on]
    others = [clip for clip in clips if clip.video in trained_on]
    random.Random(0).shuffle(others)
    return held_out + others[: max(0, _ENOUGH_CONTROLS - len(held_out))]

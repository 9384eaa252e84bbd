"""The copy check: is any synthetic frame closer to a real one than other patients' frames ever are?"""

import random
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from colofast.data import Clip, Dataset, read_frames
from colofast.data.field_of_view import Box
from colofast.data.framing import FramedClip, Framing
from colofast.data.reading import UnusableClip
from colofast.evaluation.fingerprints import Query, Search, fingerprints
from colofast.progress import counting

NO_PROOF = (
    "No flag is no proof of privacy. The check finds frames that repeat a real frame, also re-encoded, resized, "
    "mirrored or recoloured. It can miss one that is cropped, warped or blended with others, and a patient can be "
    "recognisable in a frame that copies nothing."
)
# Re-encoded and blurred copies lie well below this distance, and unrelated frames well above. Without it, one
# recording that is filed under two patients would pull the threshold to zero, and no copy would be flagged.
DUPLICATE = 0.15
# The nearest of a few controls overstates how near another patient can come: with no margin, 100 controls leave a new
# patient's clip a 2% chance of a flag, and 20 leave it 9%.
_MARGIN = 0.85
_ENOUGH_CONTROLS = 200


@dataclass(frozen=True)
class Match:
    """A clip, and the real clip that has the frame nearest to any of its own. Frames count from 0."""

    video: str
    frame: int
    nearest: str
    nearest_frame: int
    nearest_is_held_out: bool
    distance: float  # 1 - correlation: 0 for the same picture, 1 for nothing in common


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


def check_copies(
    real: Dataset,
    synthetic: Dataset,
    training: Iterable[Clip],
    framing: Framing | None = None,
    *,
    device: torch.device | str = "cpu",
    progress: bool = False,
) -> CopyCheck:
    """Compares every frame of `synthetic` with every frame of `real`, which `framing` says how training cropped.

    Clips outside `training` are searched too, since a generator may have seen more than its user remembers.
    """
    trained_on, unchecked = {clip.video for clip in training}, list[str]()
    # A file that the label table lacks is shared with its folder all the same.
    videos = [
        *(clip.video for clip in synthetic.clips),
        *(v for v in synthetic.left_out if (synthetic.root / v).exists()),
    ]
    controls, queries, sizes = _controls(real.clips, trained_on), list[Query](), Counter[tuple[int, int]]()
    with counting("Taking fingerprints", len(videos) + len(controls), progress) as step:
        for video in videos:
            if first := list(islice(_readable(synthetic, video, []), 1)):
                sizes[first[0].shape[:2]] += 1
            queries += _query(video, None, _readable(synthetic, video, unchecked), Box())
            step()
        if not queries:
            raise ValueError(f"cannot read the clips in {synthetic.root}; generate them again")
        # A longer clip has more chances of a near frame, so controls are cut to the synthetic clips' usual length.
        count, length = len(queries), statistics.mode(len(query.prints) for query in queries)
        framing = framing or Framing(*sizes.most_common(1)[0][0], clean=False)
        for clip in controls:
            frames = islice(_readable(real, clip.video, []), length)
            queries += _query(clip.video, clip.group, frames, _views(real, clip, framing, ())[0])
            step()

    search = Search(queries, device)
    with counting("Looking for copies", len(real.clips), progress) as step:
        for number, clip in enumerate(real.clips):
            views = _views(real, clip, framing, sizes)
            search.compare(number, clip.group, fingerprints(_readable(real, clip.video, unchecked), views))
            step()

    found = []
    for query, (similarity, frame, number, real_frame) in zip(queries, search.best(), strict=True):
        nearest, distance = real.clips[number].video, min(max(1 - similarity, 0.0), 1.0)
        found.append(Match(query.video, frame, nearest, real_frame, nearest not in trained_on, distance))
    nearest_control = min((match.distance for match in found[count:] if DUPLICATE <= match.distance < 1), default=0.0)
    return CopyCheck(max(_MARGIN * nearest_control, DUPLICATE), found[:count], found[count:], unchecked)


def _readable(dataset: Dataset, video: str, damaged: list[str]) -> Iterator[np.ndarray]:
    """A clip's frames as far as they can be read. If that is not to the end, it is added to `damaged`."""
    try:
        yield from read_frames(dataset.root / video)
    except UnusableClip:
        damaged.append(video)


def _query(video: str, group: str | None, frames: Iterable[np.ndarray], box: Box) -> list[Query]:
    """One query, or none for a clip with no frames."""
    batches = [batch[:, 0] for batch in fingerprints(frames, [box])]
    return [Query(video, group, torch.cat(batches))] if batches else []


def _views(real: Dataset, clip: Clip, framing: Framing, sizes: Iterable[tuple[int, int]]) -> list[Box]:
    """What a copy may show of a real frame: what training saw of it, its centre at any of `sizes`, or all of it."""
    views = []
    with suppress(UnusableClip):
        if framing.clean and (framed := FramedClip(real.path(clip), framing)).clean:
            views.append(framed.box)
    for frame in islice(_readable(real, clip.video, []), 1):
        for height, width in [(framing.height, framing.width), *sizes]:
            views.append(Box().centred(width / height * frame.shape[0] / frame.shape[1]))
    return list({tuple(round(edge, 2) for edge in box): box for box in [*views, Box()]}.values())


def _controls(clips: Sequence[Clip], trained_on: set[str]) -> list[Clip]:
    """The held-out clips. Where they are few, training clips join them, each held out with its group in turn."""
    if len({clip.group for clip in clips}) < 2:
        return []
    held_out = [clip for clip in clips if clip.video not in trained_on]
    others = [clip for clip in clips if clip.video in trained_on]
    random.Random(0).shuffle(others)
    return held_out + others[: max(0, _ENOUGH_CONTROLS - len(held_out))]

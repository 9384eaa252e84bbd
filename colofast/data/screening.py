"""Lets only endoscopy in: leaves out frames taken outside the body, and frames with text."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from colofast.data.outside import are_outside
from colofast.data.text import have_text

RUN_FRAMES = 32  # judged together
REASONS = {
    "outside": "it looks like a scene outside the body",
    "text": "it has text inside the crop",
    "lesion": "most of its lesion lies outside the crop",
}
_ADVICE = {
    "outside": "look like scenes outside the body; if they are endoscopy, add --screen text",
    "text": "have text inside the crop; give a --crop that avoids it, or --screen outside if it identifies nobody",
}


class Dropped(NamedTuple):
    """Frames in a row that were left out, by their numbers in the recording."""

    first: int
    last: int
    frames: int  # those at the frame interval
    reason: str  # a key of REASONS


def screen_run(frames: Sequence[np.ndarray], screen: str) -> list[str | None]:
    """For each of up to `RUN_FRAMES` frames of one scene, why it is left out, if it is."""
    outside = are_outside(frames) if screen in ("all", "outside") else np.zeros(len(frames), bool)
    reasons: list[str | None] = ["outside" if flag else None for flag in outside]
    # Text casts shadows too, and where it is the cause it is the better one to name.
    for number in np.flatnonzero(have_text(frames)) if screen in ("all", "text") else ():
        reasons[number] = "text"
    return reasons


def note_dropped(dropped: list[Dropped], number: int, interval: int, reason: str) -> None:
    if dropped and (dropped[-1].last + interval, dropped[-1].reason) == (number, reason):
        dropped[-1] = dropped[-1]._replace(last=number, frames=dropped[-1].frames + 1)
    else:
        dropped.append(Dropped(number, number, 1, reason))


def as_left_out(dropped: Mapping[str, Iterable[Dropped]]) -> dict[str, str]:
    """By video, as names and reasons."""
    return {
        f"{video} frames {each.first} to {each.last}": REASONS[each.reason]
        for video, own in dropped.items()
        for each in own
    }


def check_most_stay(dropped: Iterable[Dropped], kept_frames: int) -> None:
    """Screening that takes most of a dataset has more likely misjudged it."""
    counts = dict.fromkeys(_ADVICE, 0)
    for each in dropped:
        if each.reason in counts:
            counts[each.reason] += each.frames
    if (total := sum(counts.values())) > kept_frames:
        raise ValueError(
            f"{total} of {total + kept_frames} frames would be left out. Most of those "
            + _ADVICE[max(counts, key=counts.__getitem__)]
        )

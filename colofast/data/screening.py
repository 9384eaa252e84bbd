"""Lets only endoscopy in: leaves out frames taken outside the body, and frames with text.

Frames from outside are told by their shadows. An endoscope's light sits beside its lens, so its picture has almost no
narrow dark places. Faces, clothes and rooms are full of them: eyes, folds, edges of things. Colour counts for little,
since dye and narrow band give tissue any colour.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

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
_SIDE, _NARROW = 64, np.ones((5, 5), np.uint8)
_LOGARITHM = np.log(np.arange(256, dtype=np.float32) + 60)  # with an offset, so that noise in the lumen is no shadow
# Depths of a shadow, in the logarithm of brightness, and the shares of the frame above which it is outside.
_DEPTHS, _SHARES = (0.35, 0.2), (0.0058, 0.0235)
_SHARES_IF_COLD = (0.004, 0.01)  # less will do, if both are reached, where the colours are not of tissue
_COLD_SHARE = 0.12  # of lit pixels that are grey or blue
_MOST_GAIN, _PALE = 2.0, 0.7  # the second is green over red
_ALONE, _TOGETHER = 1.5, 1.0  # the scores at which a frame goes by itself, and with its neighbours


def outside_score(frame: np.ndarray) -> float:
    """Of uint8 (height, width, 3). Above 1, it looks like a scene outside the body."""
    import cv2

    small = cv2.resize(frame, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA).astype(np.float32)
    score = _shadow_score(small)
    # A wet lens or a dim room flattens the shadows. Red tissue is left alone, since its own would grow too.
    darkest, brightest = np.sort(small.mean(2), axis=None)[[_SIDE**2 // 100, -(_SIDE**2) // 100]]
    gain = min(_MOST_GAIN, 200 / max(brightest - darkest, 1))
    if gain > 1 and small[..., 1].sum() > _PALE * small[..., 0].sum():
        score = max(score, _shadow_score(((small - darkest) * gain + 10).clip(0, 255)))
    return score


def _shadow_score(small: np.ndarray) -> float:
    import cv2

    red, green, blue = cv2.split(small)
    warmest = np.maximum(red, green)
    brightest = np.maximum(warmest, blue)
    lit = brightest > 40
    if not lit.any() or _is_one_red(green[lit] / np.maximum(red[lit], 1)):
        return 0.0
    level = ((brightest + np.minimum(np.minimum(red, green), blue)) / 2).astype(np.uint8)
    # A shadow is darker than most of what is around it, which the gap between two highlights is not.
    matte = _LOGARITHM[np.minimum(level, cv2.medianBlur(level, 5))]
    shadows = np.minimum(
        cv2.morphologyEx(matte, cv2.MORPH_BLACKHAT, _NARROW), _LOGARITHM[cv2.medianBlur(level, 7)] - matte
    )
    is_cold = np.count_nonzero(lit & (blue >= 0.97 * warmest)) > _COLD_SHARE * np.count_nonzero(lit)
    shares = np.array([np.count_nonzero(shadows > depth) / shadows.size for depth in _DEPTHS])
    return float(max((shares / _SHARES).max(), is_cold * (shares / _SHARES_IF_COLD).min()))


def _is_one_red(green_over_red: np.ndarray) -> bool:
    """However rough it is, that is tissue. Skin is paler, and has eyes and hair in it."""
    return bool(green_over_red.mean() < 0.65 and green_over_red.std() < 0.03)


def are_outside(frames: Sequence[np.ndarray]) -> np.ndarray:
    """bool for each of a run of frames. Neighbours count, since the camera does not leave the body for one frame."""
    scores = np.array([outside_score(frame) for frame in frames])
    around = np.median(np.lib.stride_tricks.sliding_window_view(np.pad(scores, 3, "reflect"), 7), axis=1)
    sure = (scores > _ALONE) | ((around > _TOGETHER) & (scores > 0.5))
    # Doubtful frames go with the sure ones that they touch.
    runs = np.cumsum(scores <= 0.5)
    return (scores > 0.5) & np.isin(runs, runs[sure])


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

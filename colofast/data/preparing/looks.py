"""A few numbers for how a frame looks, by which the contact sheet finds the clips that are least like the rest."""

from typing import Any

import numpy as np

from colofast.data.blank import thumbnail

_LEAST_SPREAD = 0.02  # so that a dataset of like clips does not make much of nothing


def shown_frames(length: int) -> list[int]:
    return sorted({0, length // 2, length - 1})


def look(picture: Any) -> list[float]:
    """Its shares of red and blue, how much each varies, and how rough and how uneven its brightness is."""
    pixels = np.maximum(thumbnail(picture), 0) + 8
    total = pixels.sum(0)
    shares, levels = pixels[::2] / total, np.log(total)
    features = [
        *shares.mean(1),
        *shares.std(1),
        np.abs(np.diff(levels)).mean() / 4 if len(levels) > 1 else 0,
        levels.std() / 8,
    ]
    return [round(float(value), 3) for value in features]


def strangeness(looks: np.ndarray) -> np.ndarray:
    """For each row of (frames, features), its distance from the usual, in the spread of all."""
    offsets = np.abs(looks - np.median(looks, axis=0))
    return np.linalg.norm(offsets / (np.median(offsets, axis=0) + _LEAST_SPREAD), axis=1)

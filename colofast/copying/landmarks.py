"""Landmarks of a frame: places that are found again after a shift, a zoom, a turn or a mirroring."""

from typing import NamedTuple

import numpy as np

from colofast.data.likeness import detail, small_grey

AREA = 64 * 64  # frames are compared at about this many pixels, in their own proportions
_PER_FRAME = 16


class Landmarks(NamedTuple):
    places: np.ndarray  # fp32 (count, 4): x, y, size, and the angle in radians
    descriptors: np.ndarray  # uint8 (count, 128): the roots of SIFT's, which have a length of about 512

    def mirrored(self, width: int) -> "Landmarks":
        """As they would be found in the frame flipped from left to right."""
        x, y, size, angle = self.places.T
        cells = self.descriptors.reshape(-1, 4, 4, 8)[:, ::-1][..., -np.arange(8)]  # rows, columns, directions
        return Landmarks(np.stack([width - 1 - x, y, size, np.pi - angle], 1), cells.reshape(-1, 128))


def miniature(frame: np.ndarray) -> np.ndarray:
    """uint8 grey or RGB as small uint8 grey."""
    aspect = min(max(frame.shape[1] / frame.shape[0], 1 / 4), 4)
    return small_grey(frame, round((AREA * aspect) ** 0.5), round((AREA / aspect) ** 0.5))


def outline(grey: np.ndarray) -> np.ndarray:
    """fp32 (16, 16) of unit length: a whole frame's coarse detail, which outlasts compression that landmarks do not."""
    levelled = detail(small_grey(grey, 32, 32), 0.7).reshape(16, 2, 16, 2).mean((1, 3))
    return levelled / (np.linalg.norm(levelled) + 1e-6)


def find_landmarks(grey: np.ndarray) -> Landmarks:
    """The strongest few. A blank frame has none."""
    import cv2

    sift = cv2.SIFT.create(0, 3, 0.02, 15, 1.6, cv2.CV_8U, True)
    points, descriptors = sift.detectAndCompute(np.clip(128 + 50 * detail(grey, 1.2), 0, 255).astype(np.uint8), None)
    if not points:
        return Landmarks(np.empty((0, 4), np.float32), np.empty((0, 128), np.uint8))
    facts = np.array([(*point.pt, point.size, point.angle, point.response) for point in points], np.float32)
    facts[:, 3] *= np.pi / 180
    # Those near an edge are the first that a crop takes.
    margin = np.minimum(facts[:, :2], np.array(grey.shape[::-1]) - facts[:, :2]).min(1)
    best = np.argsort(-facts[:, 4] * np.minimum(margin / (3 * facts[:, 2]), 1))[:_PER_FRAME]
    shares = descriptors[best] / np.maximum(descriptors[best].sum(1, keepdims=True), 1)
    return Landmarks(facts[best, :4], np.minimum(512 * np.sqrt(shares), 255).astype(np.uint8))

"""How far two frames are from being one picture, once one has been laid over the other."""

from contextlib import suppress

import numpy as np

from colofast.data.likeness import detail

# Scales of detail. Any two lumens can be laid over each other, so a moved frame is judged by the finer.
_MOVED, _ALIGNING, _WHOLE = 0.7, 1.0, 1.4
_WHOLE_SLACK = 0.2  # of a side, by which a placing may miss a corner and still stand for the whole frame
_MARGIN = np.ones((7, 7), np.uint8)  # left off the overlap's edge, where detail depends on what lies beyond
_LEAST_OVERLAP = 0.35  # of each frame, margin aside
_MOST_STRETCH = 1.5
_WORTH_REFINING = 0.9


def placing(own: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The (2, 3) map from a frame's pixels to another's that takes one landmark's place to the other's."""
    turn, scale = other[3] - own[3], other[2] / own[2]
    linear = scale * np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]])
    return np.column_stack([linear, other[:2] - linear @ own[:2]]).astype(np.float32)


def turned_placing(shape: tuple[int, ...], other_shape: tuple[int, ...], turns: int) -> np.ndarray:
    """The map that lays a whole frame over another once `np.rot90` has turned it so often."""
    unit = np.linalg.matrix_power(np.array([[0, 1, 0], [-1, 0, 1], [0, 0, 1]]), turns)  # on a square of side 1
    own, other = (np.array([[width, 0, -0.5], [0, height, -0.5], [0, 0, 1]]) for height, width in (shape, other_shape))
    return (other @ unit @ np.linalg.inv(own))[:2].astype(np.float32)


def distance(frame: np.ndarray, other: np.ndarray, start: np.ndarray) -> float:
    """1 minus the correlation of two miniatures' detail, at the best placing near `start`; 1 if they hardly overlap."""
    import cv2

    own = detail(frame, _MOVED)
    found, overlap = _distance_at(own, other, start)
    if overlap is not None and found < _WORTH_REFINING:
        with suppress(cv2.error):  # it did not converge
            limits = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 1e-3
            scale = abs(np.linalg.det(start[:, :2])) ** 0.5
            pair = detail(frame, _ALIGNING), detail(other, _ALIGNING * scale)
            _, better = cv2.findTransformECC(*pair, start.copy(), cv2.MOTION_AFFINE, limits, np.ones_like(other), 3)
            found, start = min(found, _distance_at(own, other, better)[0]), better
    return min(found, _distance_if_whole(frame, other, start))


def _distance_if_whole(frame: np.ndarray, other: np.ndarray, place: np.ndarray) -> float:
    """With one frame's corners on the other's, if `place` puts them near. This outlasts hard compression."""
    import cv2

    own_size, size = (np.array(each.shape[::-1]) for each in (frame, other))
    corners = np.array([[0, 0], [1, 0], [0, 1]]) * own_size - 0.5
    placed = (corners @ place[:, :2].T + place[:, 2] + 0.5) / size
    if np.abs(placed - placed.round().clip(0, 1)).max() > _WHOLE_SLACK:
        return 1.0
    exact = cv2.getAffineTransform(corners.astype(np.float32), (placed.round() * size - 0.5).astype(np.float32))
    flags = cv2.WARP_INVERSE_MAP | cv2.INTER_CUBIC
    laid = cv2.warpAffine(other, exact, frame.shape[::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return _uncorrelated(detail(frame, _WHOLE), detail(laid, _WHOLE))


def _distance_at(own: np.ndarray, other: np.ndarray, place: np.ndarray) -> tuple[float, np.ndarray | None]:
    import cv2

    size, flags = own.shape[::-1], cv2.WARP_INVERSE_MAP
    inside = cv2.warpAffine(np.ones_like(other), place, size, flags=flags | cv2.INTER_NEAREST)
    overlap = cv2.erode(inside, _MARGIN, borderValue=0).astype(bool)
    longer, shorter = np.linalg.svd(place[:, :2], compute_uv=False)
    least = min(overlap.mean(), overlap.sum() * longer * shorter / other.size)
    if not (least > _LEAST_OVERLAP and longer < _MOST_STRETCH * shorter):
        return 1.0, None
    laid = cv2.warpAffine(other, place, size, flags=flags | cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    return _uncorrelated(own[overlap], detail(laid, _MOVED)[overlap]), overlap


def _uncorrelated(first: np.ndarray, second: np.ndarray) -> float:
    first, second = first - first.mean(), second - second.mean()
    correlation = (first * second).sum() / (np.sqrt((first * first).sum() * (second * second).sum()) + 1e-6)
    return float(np.clip(1 - correlation, 0, 1))

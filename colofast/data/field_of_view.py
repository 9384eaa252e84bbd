"""Finds the part of a recording that shows only the endoscope's picture, from a few small frames spread over it.

The picture is the largest solid patch that is coloured or changes. A field of view is convex, so the patch's hull
takes back a dark lumen and white glare. The crop is the largest rectangle in that hull that no fixed mark touches.
"""

from typing import NamedTuple

import numpy as np

_BLACK, _GREY = 32, 6  # a border's brightest channel is below the first, and its channels within the second
_NOISE = 3  # levels by which a still pixel may differ between frames
_EDGE = 20  # levels between neighbours
_MOTION = 24  # levels that most of a moving picture ranges over
_LEAST_SHARE = 0.25  # of the crop's area that must be left when marks on the picture are avoided


class Box(NamedTuple):
    """In fractions of the upright frame, so that it fits masks and depth of any resolution."""

    left: float = 0.0
    top: float = 0.0
    right: float = 1.0
    bottom: float = 1.0

    def in_pixels(self, width: int, height: int) -> tuple[float, float, float, float]:
        return self.left * width, self.top * height, self.right * width, self.bottom * height

    def centred(self, aspect: float) -> "Box":
        """Its largest centred part whose width over its height, both in fractions, is `aspect`."""
        width, height = self.right - self.left, self.bottom - self.top
        across, down = max(width - height * aspect, 0) / 2, max(height - width / aspect, 0) / 2
        return Box(self.left + across, self.top + down, self.right - across, self.bottom - down)


def find_field_of_view(samples: np.ndarray, aspect: float) -> Box:
    """`samples` is uint8 (frames, height, width, 3), and `aspect` is as in `Box.centred`."""
    planes = np.ascontiguousarray(samples.transpose(3, 0, 1, 2))  # (3, frames, height, width)
    brightest, green = planes.max(0), planes[1]
    colour = brightest - planes.min(0)
    coloured = (colour > _GREY) | ((colour > _NOISE) & (colour > brightest // 2))  # dim tissue is still red
    border = _mostly((brightest < _BLACK) & ~coloured, 0.25) & ~_is_lit_at_times(brightest, coloured)
    border |= _flat_background(planes)
    changes = _mostly(_distance(brightest[1:], brightest[:-1]) > _NOISE, 0.4)
    patch = ~border & (changes | _mostly(coloured, 0.5))
    if patch.mean() < 0.05:  # a still picture with no colour
        patch = ~border
    edges = _fixed_edges(green)
    moves = patch.any() and np.median((green.max(0) - green.min(0))[patch]) > _MOTION
    # In a still scene the tissue's own edges are fixed too. A few lone pixels are glare.
    marks = edges & (_window_sums(edges, 3) >= 6) & _could_be_drawn(green) if moves else np.zeros_like(edges)

    whole = Box().centred(aspect)
    radius = max(round(0.025 * min(patch.shape)), 1)  # wider than any stroke of text
    core = _largest_patch(~_grown(~patch | marks, radius))
    if not core.any():
        return whole
    inside = _convex_hull(_grown(core, radius))
    if _is_lumen(~inside, border, edges):
        inside[:] = True
    inside = ~_grown(~inside, 2)  # the rim is blurred
    plain, clear = (_largest_rectangle(area, aspect) for area in (inside, inside & ~_grown(marks, 3)))
    if plain is None:
        return whole
    if clear is None or (clear.bottom - clear.top) ** 2 < _LEAST_SHARE * (plain.bottom - plain.top) ** 2:
        return plain  # screening leaves the frames out if the marks are text
    return clear


def _mostly(flags: np.ndarray, share: float) -> np.ndarray:
    """(frames, ...) -> where at least that share of the frames, and at least one, is flagged."""
    return flags.sum(0, dtype=np.uint8) >= max(share * len(flags), 1)


def _distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.maximum(first, second) - np.minimum(first, second)


def _is_lit_at_times(brightest: np.ndarray, coloured: np.ndarray) -> np.ndarray:
    """Where dark frames take turns with dim, coloured ones. A title or a photograph over the border is not dim."""
    return _mostly(coloured & (brightest < 2 * _BLACK), 0.5)


def _could_be_drawn(plane: np.ndarray) -> np.ndarray:
    """Near thin strokes or an unchanging patch. An instrument keeps its place too, but has neither."""
    steps = np.diff(plane.astype(np.int16), axis=2, prepend=plane[..., :1])
    rising, falling = (_window_sums(_mostly(sign * steps > _EDGE, 0.75), 3) >= 3 for sign in (1, -1))
    middle = np.median(plane, axis=0).astype(np.uint8)
    constant = _mostly(_distance(plane, middle) <= _NOISE, 0.75) & (middle > _BLACK)
    return _grown(rising & falling, 2) | _grown(_window_sums(constant, 1) >= 8, 3)


def _flat_background(planes: np.ndarray) -> np.ndarray:
    """Where a frame has the one colour, of any kind, that much of its outline has all the time."""
    outline = np.concatenate([planes[..., 0], planes[..., -1], planes[..., 0, :], planes[..., -1, :]], axis=-1)
    colour = np.median(outline, axis=(1, 2)).astype(np.uint8)[:, None, None]
    is_black = colour.max() <= _NOISE  # which dim tissue comes too near to, and the caller finds anyway
    if is_black or _mostly(_distance(outline, colour).max(0) <= _NOISE, 0.75).mean() < 0.4:
        return np.zeros(planes.shape[2:], bool)
    return _mostly(_distance(planes, colour[..., None]).max(0) <= 2 * _NOISE, 0.5)


def _fixed_edges(plane: np.ndarray) -> np.ndarray:
    """Where brightness steps the same way in nearly every frame: text, insets and the rim, but no moving tissue."""
    signed, edges = plane.astype(np.int16), np.zeros(plane.shape[1:], bool)
    for axis, place in (1, np.s_[1:]), (2, np.s_[:, 1:]):
        step = np.diff(signed, axis=axis)
        edges[place] |= _mostly(step > _EDGE, 0.75) | _mostly(step < -_EDGE, 0.75)
    return edges


def _is_lumen(outside: np.ndarray, border: np.ndarray, edges: np.ndarray) -> bool:
    """Whether what the hull leaves out is only darkness: it fades in, holds no mark, and does not surround it."""
    corners = np.ix_([0, -1], [0, -1])
    return not (outside & border)[corners].all() and (edges & _grown(outside, 2)).sum() < 0.03 * min(edges.shape)


def _summed(mask: np.ndarray) -> np.ndarray:
    """Entry (y, x) counts `mask[:y, :x]`."""
    table = np.zeros((mask.shape[0] + 1, mask.shape[1] + 1), np.int32)
    table[1:, 1:] = mask.cumsum(0, dtype=np.int32).cumsum(1, dtype=np.int32)
    return table


def _rectangle_sums(table: np.ndarray, height: int, width: int) -> np.ndarray:
    return table[height:, width:] - table[:-height, width:] - table[height:, :-width] + table[:-height, :-width]


def _window_sums(mask: np.ndarray, radius: int) -> np.ndarray:
    return _rectangle_sums(_summed(np.pad(mask, radius)), 2 * radius + 1, 2 * radius + 1)


def _grown(mask: np.ndarray, radius: int) -> np.ndarray:
    return _window_sums(mask, radius) > 0


def _largest_patch(mask: np.ndarray) -> np.ndarray:
    """The connected part of `mask` around its densest place."""
    density = _window_sums(mask, min(mask.shape) // 4) * mask
    patch = np.zeros_like(mask)
    patch.flat[density.argmax()] = mask.any()
    # A number for each unbroken run of pixels along the rows, and along the columns. The patch spreads a run at a time.
    rows, columns = (np.cumsum(np.pad(~each, ((0, 0), (1, 0)), constant_values=True)) for each in (mask, mask.T))
    runs = rows.reshape(len(mask), -1)[:, 1:], columns.reshape(len(mask.T), -1)[:, 1:].T
    size = -1
    while size != (size := patch.sum()):
        for run in runs:
            reached = np.zeros(run.max() + 1, bool)
            reached[run[patch]] = True
            patch = reached[run] & mask
    return patch


def _convex_hull(mask: np.ndarray) -> np.ndarray:
    rows, width = np.flatnonzero(mask.any(1)), mask.shape[1]

    def margin(ends: np.ndarray) -> np.ndarray:
        """The greatest convex function of the row that is nowhere above `ends`."""
        chain: list[tuple[int, int]] = []
        for y, x in zip(rows.tolist(), ends[rows].tolist(), strict=True):
            while len(chain) > 1:
                (y0, x0), (y1, x1) = chain[-2:]
                if (x1 - x0) * (y - y0) < (x - x0) * (y1 - y0):
                    break
                chain.pop()
            chain.append((y, x))
        ys, xs = np.transpose(chain)
        return np.interp(np.arange(len(mask)), ys, xs, left=width, right=width)[:, None]

    columns = np.arange(width)
    return (columns >= margin(mask.argmax(1))) & (columns[::-1] >= margin(mask[:, ::-1].argmax(1)))


def _largest_rectangle(area: np.ndarray, aspect: float) -> Box | None:
    """Of the largest that fit, the one nearest the middle of their places."""
    rows, columns = area.shape
    if area.all():
        return Box().centred(aspect)
    blocked, best = _summed(~area), None
    low, high = 1, rows
    while low <= high:
        height = (low + high) // 2
        width = max(round(height / rows * aspect * columns), 1)
        if width <= columns and (fits := _rectangle_sums(blocked, height, width) == 0).any():
            best, low = (fits, height, width), height + 1
        else:
            high = height - 1
    if best is None:
        return None
    fits, height, width = best
    places = np.argwhere(fits)
    top, left = places[np.abs(places - places.mean(0)).sum(1).argmin()].tolist()
    return Box(left / columns, top / rows, (left + width) / columns, (top + height) / rows).centred(aspect)

"""How alike two pictures are, whatever their encoding, size and lighting, and an index to find the alike ones.

OpenCV is imported on use, so that a command which compares no pictures starts without it.
"""

import numpy as np

_FLAT = 0.05  # of `detail`'s deviation
_INDEXED_LENGTH, _TREES, _PCA_SAMPLES = 32, 2, 20_000


def small_grey(picture: np.ndarray, width: int, height: int) -> np.ndarray:
    """uint8 (height, width), of uint8 grey or RGB."""
    import cv2

    grey = np.ascontiguousarray(picture)
    grey = cv2.cvtColor(grey, cv2.COLOR_RGB2GRAY) if grey.ndim == 3 else grey
    return cv2.resize(grey, (width, height), interpolation=cv2.INTER_AREA if width < grey.shape[1] else cv2.INTER_CUBIC)


def detail(grey: np.ndarray, fine: float = 1.0) -> np.ndarray:
    """fp32. Finer detail is a codec's noise, and coarser is the lighting that all endoscopy shares.

    Every region counts alike, or a border or a highlight would outweigh the tissue.
    """
    import cv2

    levels = grey.astype(np.float32)
    band = cv2.GaussianBlur(levels, (0, 0), fine) - cv2.GaussianBlur(levels, (0, 0), 3 * fine)
    return band / (np.sqrt(cv2.GaussianBlur(band * band, (0, 0), 4 * fine)) + 1)


def is_flat(levelled: np.ndarray) -> bool:
    return bool(levelled.std() < _FLAT)


def continuity(first: np.ndarray, second: np.ndarray) -> float:
    """The best correlation of two pictures' detail over small shifts. Flat pictures follow from anything."""
    import cv2

    pair = [detail(small_grey(picture, 48, 48), 1.3) for picture in (first, second)]
    if any(map(is_flat, pair)):
        return 1.0
    return max(float(cv2.matchTemplate(a, b[9:-9, 9:-9], cv2.TM_CCOEFF_NORMED).max()) for a, b in (pair, pair[::-1]))


class Neighbours:
    """Approximate nearest neighbours by FLANN's k-d trees, so a search's time hardly grows with what is searched."""

    def __init__(self, vectors: np.ndarray) -> None:
        import cv2

        sample = vectors[:: max(len(vectors) // _PCA_SAMPLES, 1)].astype(np.float32)
        self._axes = np.linalg.eigh(np.cov(sample.T, bias=True))[1][:, -_INDEXED_LENGTH:].astype(np.float32)
        self._points = np.concatenate(
            [self._project(part) for part in np.array_split(vectors, len(vectors) // 2**16 + 1)]
        )
        cv2.setRNGSeed(0)
        self._index = cv2.flann.Index(self._points, {"algorithm": 1, "trees": _TREES})

    def search(self, vectors: np.ndarray, count: int, checks: int) -> np.ndarray:
        """(len(vectors), up to `count`) row numbers, from looking at about `checks` rows for each."""
        count = min(count, len(self._points))
        return self._index.knnSearch(self._project(vectors), count, params={"checks": checks})[0]

    def _project(self, vectors: np.ndarray) -> np.ndarray:
        # Not a matrix product, whose threads would go on spinning beside the callers' own.
        return np.einsum("nd,dk->nk", vectors.astype(np.float32), self._axes)

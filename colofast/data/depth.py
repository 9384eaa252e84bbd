"""Depth in any unit, made what DepthPilot takes: valid everywhere, larger meaning farther, scaled for each clip."""

import numpy as np
from PIL import Image, ImageOps

PERCENTILES = (2, 98)  # these become -1 and 1
LIMIT = 2.0  # of normalised depth, so that a few wild pixels cannot swamp the encoder
MAX_DISTANCE_RATIO = 50  # inverse depth reaches zero; such pixels are put this many times as far as the near end


def as_depth(values: np.ndarray, inverse: bool = False, source: str = "the depth") -> np.ndarray:
    """One stored (H, W) map as fp32 distances, each invalid pixel filled from the valid ones around it.

    Invalid are NaN, infinity and negative values; 0 and 65535 in 16-bit depth; and 0 in floating-point depth.
    All of 0 to 255 is valid, as is 0 in inverse depth, because estimators stretch their output over the whole range.
    """
    if values.ndim != 2 or values.size == 0 or values.dtype.kind not in "uif":
        raise ValueError(f"{source} is {values.dtype} {values.shape}, and a depth map is (height, width) numbers")
    depth: np.ndarray = values.astype(np.float32)
    valid = np.isfinite(depth) & (depth >= 0)
    if values.dtype != np.uint8 and not inverse:
        valid &= (depth != 0) & (values.dtype.kind == "f" or depth != 65535)
    if not (valid & (depth != 0)).any():
        raise ValueError(f"{source} has no valid pixel: each is 0, negative, NaN, infinite, or 65535 in 16 bits")
    if (depth < 0).any() and len(np.unique(depth[(depth < 0) & np.isfinite(depth)])) > 1 and valid.mean() < 0.9:
        raise ValueError(f"{source} has many negative values, which are no distances; add an offset to remove them")
    depth = _fill(depth, valid)
    if inverse:
        near = np.percentile(depth, PERCENTILES[1]) or depth.max()
        depth = 1 / np.maximum(depth, near / MAX_DISTANCE_RATIO)
    return depth.astype(np.float32)


def fit_depth(depth: np.ndarray, height: int, width: int) -> np.ndarray:
    """`fit_frame` for a depth map. Values are picked and not blended, as they are for training."""
    return np.asarray(ImageOps.fit(Image.fromarray(depth), (width, height), Image.Resampling.NEAREST))


def normalise_depth(clip: np.ndarray) -> np.ndarray:
    """Scales a clip's depth so that its 2nd and 98th percentiles become -1 and 1, and limits it to ±2.

    All frames share one scale, so that a wall that comes nearer is seen to.

    Args:
        clip: (F, H, W), in any unit.

    Example:
        >>> normalise_depth(np.arange(101.0).reshape(1, 1, 101))[0, 0, [2, 50, 98]].tolist()
        [-1.0, 0.0, 1.0]
    """
    near, far = np.percentile(clip, PERCENTILES)
    if not far - near > 1e-5 * abs(far):  # nearly all is flat, up to the rounding of a resize
        near, far = clip.min(), clip.max()
    if not far - near > 1e-5 * abs(far):
        return np.zeros(clip.shape, np.float32)
    return np.clip((clip - near) / (far - near) * 2 - 1, -LIMIT, LIMIT).astype(np.float32)


def _fill(depth: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Gives a hole the mean of the valid pixels in the smallest cell around it that has some."""
    if valid.all():
        return depth
    height, width = depth.shape

    def halved(x: np.ndarray) -> np.ndarray:
        padded = np.pad(x, ((0, height % 2), (0, width % 2)))
        return padded.reshape(len(padded) // 2, 2, -1, 2).sum((1, 3), dtype=np.float64)

    counts = halved(valid)
    coarse = _fill(halved(np.where(valid, depth, 0)) / np.maximum(counts, 1), counts > 0)
    return np.where(valid, depth, coarse.repeat(2, 0).repeat(2, 1)[:height, :width])

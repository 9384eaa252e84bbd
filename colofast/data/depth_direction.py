"""Catches depth that is larger when nearer. An endoscope carries its light, so near walls are the bright ones."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from PIL import Image

from colofast.data.dataset import Dataset
from colofast.data.depth_files import read_depth
from colofast.data.labels import Clip
from colofast.data.reading import read_frames

_CLIPS, _SIDE = 9, 24
_WRONG_WAY = 0.4  # the rank correlation of brightness with distance


def check_depth_direction(dataset: Dataset, clips: Sequence[Clip], inverse: bool | None) -> None:
    """Raises if the depth seems inverse. Where the user has said which it is, `inverse` is not None, and is trusted."""
    with_depth = [(clip, path) for clip in clips if inverse is None and (path := dataset.annotation(clip, "depth"))]
    correlations = []
    for clip, path in with_depth[:: max(len(with_depth) // _CLIPS, 1)]:
        with suppress(ValueError):  # it is named when it is read
            pair = _ranks(next(read_frames(dataset.path(clip))).max(-1)), _ranks(next(read_depth(path)))
            if all(map(np.std, pair)):
                correlations.append(np.corrcoef(*pair)[0, 1])
    if correlations and np.median(correlations) > _WRONG_WAY:
        raise ValueError(
            f"the depth of {dataset.root} is larger where the picture is brighter, so larger seems to mean nearer; "
            "add --inverse-depth, or --no-inverse-depth if larger does mean farther"
        )


def _ranks(values: np.ndarray) -> np.ndarray:
    """Of the middle of the frame, which no border reaches."""
    height, width = values.shape
    middle = width / 5, height / 5, 4 * width / 5, 4 * height / 5
    small = np.asarray(Image.fromarray(values.astype(np.float32)).resize((_SIDE, _SIDE), Image.Resampling.BOX, middle))
    return np.unique(small, return_inverse=True)[1].ravel()

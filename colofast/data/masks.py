"""Reads a clip's masks, and measures how much of a lesion a crop keeps."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import ImageOps

from colofast.data.depth_files import array_frames
from colofast.data.field_of_view import Box
from colofast.data.reading import UnusableClip, is_video, mask_files, open_image, read_frames

_LEAST_KEPT = 1 / 3


def read_masks(path: Path) -> Iterator[np.ndarray]:
    """bool (H, W) from an .npy file, a video, or images in which over half of the highest value is set."""
    if path.suffix.lower() == ".npy":
        try:
            yield from (mask != 0 for mask in array_frames(np.lib.format.open_memmap(path, mode="r"), str(path)))
        except (OSError, EOFError) as error:
            raise UnusableClip(f"cannot read the masks in {path}: {error}") from error
    elif is_video(path):
        yield from (frame.max(-1) > 127 for frame in read_frames(path))
    else:
        for file in mask_files(path):
            with open_image(file) as opened:
                image = ImageOps.exif_transpose(opened)
                values = np.asarray(image) if len(image.getbands()) == 1 else np.asarray(image.convert("RGB")).max(-1)
            yield values > (127 if opened.format == "JPEG" else values.max() // 2)


def lesion_area(mask: np.ndarray, box: Box) -> tuple[int, int]:
    """Its pixels inside the box, and in all."""
    left, top, right, bottom = map(round, box.in_pixels(*mask.shape[::-1]))
    return int(np.count_nonzero(mask[top:bottom, left:right])), int(np.count_nonzero(mask))


def is_cropped_away(areas: Iterable[tuple[int, int]]) -> bool:
    """Whether a clip with those `lesion_area`s would carry the label of something that it hardly shows."""
    inside, total = np.sum([(0, 0), *areas], axis=0)
    return bool(inside < _LEAST_KEPT * total)

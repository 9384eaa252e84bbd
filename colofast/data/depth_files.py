"""Reads depth as people store it: an image, a .npy array, a grey video, or a folder that may hold other frames too."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from colofast.data.depth import as_depth
from colofast.data.reading import IMAGE_SUFFIXES, VIDEO_SUFFIXES, open_video, read_frames, read_image, visible_entries

_MAP_SUFFIXES = (*IMAGE_SUFFIXES, ".npy")
_DEPTH_WORDS = re.compile("depth|disp", re.IGNORECASE)
_OTHER_WORDS = re.compile("normal|flow|mask|occlusion", re.IGNORECASE)  # what renderers write beside colour and depth
_MAX_TINT = 3.0  # mean gap between a pixel's channels, of 255; compression leaves grey a little tinted


def read_depth(source: str | Path, inverse: bool = False) -> Iterator[np.ndarray]:
    """Yields fp32 (H, W) maps in which larger is farther and invalid pixels have been filled.

    Args:
        source: A folder of maps, a `.npy`, TIFF or PNG file, or a grey video.
        inverse: Whether larger values in the files mean nearer.

    Example:
        >>> np.save("depth.npy", np.ones((3, 4, 5), np.float32))
        >>> [depth.shape for depth in read_depth("depth.npy")]
        [(4, 5), (4, 5), (4, 5)]
    """
    first = None
    for name, values in _stored_maps(Path(source)):
        depth = as_depth(values, inverse, name)
        first = first or depth.shape
        if depth.shape != first:
            raise ValueError(
                f"{name} is {depth.shape[1]}x{depth.shape[0]}, but the depth maps before it are {first[1]}x{first[0]}; "
                "frames of mixed sizes are not one clip"
            )
        yield depth
    if first is None:
        raise ValueError(f"{source} holds no depth map")


def read_reference(source: str | Path) -> np.ndarray:
    """uint8 (H, W, 3): an image, the first frame of a video, or the first colour frame in a folder."""
    path = Path(source)
    if not path.exists():
        raise ValueError(f"{path} does not exist; name an image, a video or a folder of frames")
    if path.is_dir():
        firsts = [files[0] for files in _series(path) if not _OTHER_WORDS.search(files[0].stem)]
        colour = [first for first in firsts if _is_colour(_load(first)) and not _DEPTH_WORDS.search(first.stem)]
        if not colour:
            raise ValueError(f"{path} holds no colour frame to take as the reference image")
        path = colour[0]
    return next(read_frames(path)) if path.suffix.lower() in VIDEO_SUFFIXES else read_image(path)


def depth_files(folder: Path) -> list[Path]:
    """A folder's depth maps in numeric order: the series that is named as depth, or else the one that looks like it."""
    found = _series(folder)
    if not found:
        raise ValueError(f"{folder} holds no depth map; name a folder of PNG, TIFF or .npy maps, or one file")
    named = [files for files in found if _DEPTH_WORDS.search(files[0].stem)]
    found = named or [files for files in found if not _OTHER_WORDS.search(files[0].stem)] or found
    if len(found) > 1:  # 16-bit or floating-point maps come before 8-bit grey ones, and those before colour
        ranks = [(not _is_colour(values), values.dtype != np.uint8) for values in (_load(files[0]) for files in found)]
        found = [files for files, rank in zip(found, ranks, strict=True) if rank == max(ranks)]
        if len(found) > 1 and max(ranks)[0]:
            raise ValueError(
                f"{folder} has depth maps named like both {found[0][0].name} and {found[1][0].name}; "
                "give each series a folder of its own"
            )
    return found[0]


def _series(folder: Path) -> list[list[Path]]:
    """The maps and frames in a folder, grouped by their names less the numbers."""
    groups = defaultdict(list)
    for path in visible_entries(folder):
        if path.suffix.lower() in _MAP_SUFFIXES and not path.is_dir():
            groups[re.sub(r"\d+", "#", path.name.lower())].append(path)
    return list(groups.values())


def _stored_maps(source: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Each (H, W) map as it is stored, with what a message would call it."""
    if not source.exists():
        raise ValueError(f"{source} does not exist; name a depth image, a .npy file, a video or a folder of maps")
    if not source.is_dir() and source.suffix.lower() not in (*_MAP_SUFFIXES, *VIDEO_SUFFIXES):
        raise ValueError(f"cannot read depth from {source}; name a PNG or TIFF, a .npy file, a video or a folder")
    paths = depth_files(source) if source.is_dir() else [source]
    for path in paths:
        for number, values in enumerate(_file_frames(path)):
            if number and len(paths) > 1:
                raise ValueError(f"{source} holds the depth of several clips; name one, such as {path}")
            name = f"frame {number} of {path}" if number else str(path)
            yield name, as_grey(values, name)


def _file_frames(path: Path) -> Iterator[np.ndarray]:
    if path.suffix.lower() in VIDEO_SUFFIXES:
        yield from _video_frames(path)
    elif path.suffix.lower() == ".npy":
        yield from array_frames(_load(path), str(path))
    else:
        yield from _image_pages(path)


def array_frames(values: np.ndarray, name: str) -> np.ndarray:
    """(H, W) or (F, H, W), with or without an axis for the one channel, as (F, H, W)."""
    if values.ndim in (3, 4) and values.shape[-1] == 1:
        values = values[..., 0]
    elif values.ndim == 4 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim == 2 or (values.ndim == 3 and values.shape[-1] == 3):
        values = values[None]
    if values.ndim != 3 and values.shape[3:] != (3,):
        raise ValueError(f"{name} is shaped {values.shape}, and depth is (frames, height, width) or (height, width)")
    return values


def as_grey(values: np.ndarray, name: str) -> np.ndarray:
    """One channel of a map that has three equal ones."""
    if _is_colour(values):
        raise ValueError(
            f"{name} is in colour, so it is a colour-mapped picture of depth or an ordinary frame; "
            "give the depth values themselves, or estimate depth from frames with --depth-model"
        )
    return values[..., 1] if values.ndim == 3 else values


def _is_colour(values: np.ndarray) -> bool:
    if values.ndim != 3 or values.shape[-1] != 3 or values.dtype.kind not in "uif":
        return False
    return bool(np.ptp(values, axis=-1).mean() > (_MAX_TINT if values.dtype == np.uint8 else 0))


def _load(path: Path) -> np.ndarray:
    """A .npy file's array, which stays on the disk, or an image's first page."""
    if path.suffix.lower() != ".npy":
        return next(_image_pages(path))
    try:
        return np.lib.format.open_memmap(path, mode="r")  # this never unpickles
    except (OSError, ValueError, EOFError) as error:
        raise ValueError(f"cannot read the depth in {path}: {error}") from error


def _image_pages(path: Path) -> Iterator[np.ndarray]:
    """(H, W) in 16 or 32 bits, or uint8 (H, W, 3). A TIFF may hold a whole clip."""
    try:
        with Image.open(path) as image:
            for page in range(getattr(image, "n_frames", 1)):
                image.seek(page)
                upright = ImageOps.exif_transpose(image)
                yield np.asarray(upright if image.mode.startswith(("I", "F")) else upright.convert("RGB"))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the depth in {path}: {error}") from error


def _video_frames(path: Path) -> Iterator[np.ndarray]:
    with open_video(path) as stream:
        components = stream.codec_context.format.components if stream.codec_context.format else ()
    is_deep_grey = len(components) == 1 and components[0].bits > 8
    return read_frames(path, "gray16le" if is_deep_grey else "rgb24")

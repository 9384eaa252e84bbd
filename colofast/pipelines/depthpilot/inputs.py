"""From the depth and the reference images that users give, to arrays at the size that is being generated."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from colofast.data.depth import as_depth, fit_depth, normalise_depth
from colofast.data.depth_files import array_frames, as_grey, read_depth, read_reference
from colofast.data.reading import IMAGE_SUFFIXES, fit_frame, read_frames, read_image
from colofast.models.depthpilot.depth_estimator import DepthEstimator

Source = str | Path | np.ndarray | Tensor | Image.Image


def _array(source: Any) -> np.ndarray:
    if not isinstance(source, Tensor):
        return np.asarray(source)
    return (source.float() if source.is_floating_point() else source).numpy(force=True)


def depth_sources(depth: Any, estimated: bool) -> list[Any]:
    """One entry for each clip that was given. `estimated` says that they hold colour frames."""
    if isinstance(depth, str | Path):
        return [depth]
    frame_axes = 3 if estimated else 2
    if not isinstance(depth, list | tuple):
        values = _array(depth)
        is_batch = values.ndim == frame_axes + 2 and (estimated or values.shape[-1] > 3)
        return list(values) if is_batch else [values]
    if not depth:
        raise ValueError("depth is an empty list; give one clip's depth, or one for each clip")
    clips: list[Any] = [x if isinstance(x, str | Path) else _array(x) for x in depth]
    if not all(isinstance(x, Image.Image) or np.ndim(own) == frame_axes for x, own in zip(depth, clips, strict=True)):
        return clips
    if len(shapes := {np.shape(frame) for frame in clips}) > 1:
        raise ValueError(f"the depth has frames of mixed sizes, {' and '.join(map(str, sorted(shapes)))}")
    return [np.stack(clips)]


def estimate_depth(estimator: DepthEstimator, frames: Iterable[np.ndarray], inverse: bool | None) -> np.ndarray:
    """(F, H, W), as `as_depth` gives it. Where `inverse` is None, the estimator's kind decides."""
    inverse = estimator.inverse if inverse is None else inverse
    return np.stack([as_depth(estimator(frame), inverse, f"what {estimator.name} estimated") for frame in frames])


def load_depth(
    source: Any, window: slice, size: tuple[int, int], inverse: bool | None, estimator: DepthEstimator | None
) -> np.ndarray:
    """fp32 (F, H, W), not yet normalised: as much of `window` as the source has. Nothing past it is read."""

    def fitted(series: Iterable[np.ndarray], fit: Callable[..., np.ndarray]) -> list[np.ndarray]:
        if kept := [fit(each, *size) for each in itertools.islice(series, window.start, window.stop)]:
            return kept
        raise ValueError(f"the depth has no frame {window.start}; frames are counted from 0")

    if estimator is not None:
        return estimate_depth(estimator, fitted(_colour_frames(source), fit_frame), inverse)
    if isinstance(source, str | Path):
        return np.stack(fitted(read_depth(source, bool(inverse)), fit_depth))
    named = ((f"frame {number} of the depth", x) for number, x in enumerate(array_frames(source, "the depth")))
    return np.stack(fitted((as_depth(as_grey(x, name), bool(inverse), name) for name, x in named), fit_depth))


def _colour_frames(source: Any) -> Iterator[np.ndarray]:
    if not isinstance(source, str | Path):
        return map(_checked_image, source if source.ndim == 4 else [source])
    return iter([read_image(Path(source))]) if Path(source).suffix.lower() in IMAGE_SUFFIXES else read_frames(source)


def stack_depth(clips: list[np.ndarray], frames: int | None) -> np.ndarray:
    """Normalised (B, F, H, W). `frames` is what was asked for; without it, all must be equally long."""
    lengths = sorted({len(clip) for clip in clips})
    if frames is not None and lengths[0] < frames:
        raise ValueError(f"the depth gives {lengths[0]} frames, and {frames} were asked for; ask for fewer")
    if len(lengths) > 1:
        raise ValueError(f"the clips' depth has from {lengths[0]} to {lengths[-1]} frames; set num_frames={lengths[0]}")
    return np.stack([normalise_depth(clip) for clip in clips])


def load_images(image: Any, size: tuple[int, int]) -> np.ndarray:
    """uint8 (B, H, W, 3), from one image or several, cropped as training frames are."""
    several = isinstance(image, list | tuple) or getattr(image, "ndim", 0) == 4
    if several and not len(image):
        raise ValueError("image is empty; give one reference image, or one for each clip")
    return np.stack([fit_frame(_load_image(each), *size) for each in (image if several else [image])])


def _load_image(source: Any) -> np.ndarray:
    if isinstance(source, str | Path):
        return read_reference(source)
    if isinstance(source, Image.Image) and not source.mode.startswith(("I", "F")):
        source = ImageOps.exif_transpose(source).convert("RGB")
    return _checked_image(_array(source))


def _checked_image(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (3, 4) or not pixels.size:
        raise ValueError(f"an image must be a path, a PIL image or uint8 (H, W, 3), not {pixels.dtype} {pixels.shape}")
    return pixels[..., :3]

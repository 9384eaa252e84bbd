"""Encodes each clip once and keeps the result on disk, under a name that is a hash of all that it depends on."""

import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.lib import format as npy
from safetensors.torch import save as serialize

from colofast.data.reading import clip_files, fit_frame, fit_map, read_frames
from colofast.files import staged

# Part of every name. Raise it when frames are read, fitted or stored differently.
FORMAT_VERSION = 1
_PIXELS_PER_CALL = 2**21  # bounds the encoder's memory at any frame size
_MAX_FRAMES_PER_CALL = 16

# uint8 (frames, height, width, 3) -> (frames, ...), or several such arrays by name, which are read back as the fields
# of one. Where depth is read too, its second argument is fp32 (frames, height, width), cropped as the frames are.
Encode = Callable[..., np.ndarray | Mapping[str, np.ndarray]]
# What `Dataset.annotation(clip, "depth")` gives -> one (H, W) map for each of the clip's frames.
ReadDepth = Callable[[Path], Iterable[np.ndarray]]


def default_cache_folder() -> Path:
    """Outside the run's folder, which people share: latents decode back to the patients' video."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "colofast" / "latents"


def weights_digest(module: torch.nn.Module) -> str:
    """Changes with any weight, and with the precision."""
    digest = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        digest.update(serialize({name: tensor.contiguous()}))
    return digest.hexdigest()


def content_digest(clip: Path) -> str:
    """A hash of a clip's bytes. Sizes and dates are not trusted: copying and archiving tools set them."""
    digest = hashlib.sha256()
    for path in clip_files(clip):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


@dataclass(frozen=True)
class EncodedClip:
    path: Path
    frames: int
    content: str  # the source clip's `content_digest`

    def read(self, start: int, frames: int) -> np.ndarray:
        """(frames, ...); only these are read from the disk."""
        return np.array(np.load(self.path, mmap_mode="r")[start : start + frames])


@dataclass(frozen=True)
class LatentCache:
    folder: Path
    encode: Encode
    encoder_id: str  # must change whenever `encode` would give another result
    height: int
    width: int
    frame_interval: int = 1
    read_depth: ReadDepth | None = None

    def get(self, clip: Path, depth: Path | None = None) -> EncodedClip:
        """The clip's encoding, made now if it is missing or cut short."""
        content = content_digest(clip) + (content_digest(depth) if depth else "")
        key = repr((FORMAT_VERSION, content, self.encoder_id, self.height, self.width, self.frame_interval))
        path = self.folder / f"{hashlib.sha256(key.encode()).hexdigest()}.npy"
        try:
            frames = len(np.load(path, mmap_mode="r"))
        except (FileNotFoundError, EOFError, ValueError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with staged(path, overwrite=True) as temporary:
                frames = _write_array(self._encode_in_chunks(clip, depth), temporary)
        return EncodedClip(path, frames, content)

    def _encode_in_chunks(self, clip: Path, depth: Path | None) -> Iterator[np.ndarray]:
        series = [read_frames(clip), *([self.read_depth(depth)] if depth and self.read_depth else [])]
        kept = itertools.islice(zip(*series, strict=True), 0, None, self.frame_interval)
        size = self.height, self.width
        fitted = ((fit_frame(frame, *size), *(fit_map(each, *size) for each in maps)) for frame, *maps in kept)
        chunk_size = min(max(_PIXELS_PER_CALL // (self.height * self.width), 1), _MAX_FRAMES_PER_CALL)
        while chunk := list(itertools.islice(fitted, chunk_size)):
            encoded = self.encode(*map(np.stack, zip(*chunk, strict=True)))
            parts = encoded.values() if isinstance(encoded, Mapping) else [encoded]
            if not all(np.isfinite(part).all() for part in parts):
                raise ValueError(f"encoding {clip} gave values that are not finite; try --precision fp32")
            yield _as_records(encoded) if isinstance(encoded, Mapping) else encoded


def _as_records(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """One record for each frame."""
    fields = [(name, array.dtype, array.shape[1:]) for name, array in arrays.items()]
    records = np.empty(len(next(iter(arrays.values()))), fields)
    for name, array in arrays.items():
        records[name] = array
    return records


def _write_array(chunks: Iterator[np.ndarray], path: Path) -> int:
    """Joins chunks along their first axis into one .npy file, holding one at a time. Returns that axis's length."""
    first = next(chunks)
    header = {"descr": npy.dtype_to_descr(first.dtype), "fortran_order": False, "shape": first.shape}
    length = 0
    with path.open("wb") as file:
        npy.write_array_header_1_0(file, header)
        for chunk in itertools.chain([first], chunks):
            file.write(chunk.tobytes())
            length += len(chunk)
        file.seek(0)  # NumPy pads the header so that the first axis can grow in place
        npy.write_array_header_1_0(file, {**header, "shape": (length, *first.shape[1:])})
    return length

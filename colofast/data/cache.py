"""Encodes each clip once and keeps the result on disk, under a name that is a hash of all that it depends on."""

import hashlib
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib import format as npy

from colofast.data.framing import FramedClip, Framing
from colofast.data.reading import UnusableClip, clip_files, visible_entries
from colofast.files import staged

if TYPE_CHECKING:
    import torch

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


def weights_digest(module: "torch.nn.Module") -> str:
    """Changes with any weight, and with the precision."""
    from safetensors.torch import save as serialize  # here, so that `prepare` starts without torch

    digest = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        digest.update(serialize({name: tensor.contiguous()}))
    return digest.hexdigest()


def content_digest(clip: Path) -> str:
    """A hash of a clip's bytes. Sizes and dates are not trusted: copying and archiving tools set them."""
    return _digest(clip_files(clip))


def annotation_digest(path: Path) -> str:
    """The same for depth or masks, whose folder may hold arrays too."""
    return _digest([each for each in visible_entries(path) if each.is_file()] if path.is_dir() else [path])


def _digest(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        try:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise UnusableClip(f"cannot read {path}: {error.strerror}") from error
    return digest.hexdigest()


@dataclass(frozen=True)
class EncodedClip:
    path: Path
    frames: int
    content: str  # the source clip's `content_digest`
    first: int = 0  # the place of its first frame in the file
    gaps: tuple[int, ...] = ()  # the places before which blank frames were skipped

    def read(self, start: int, frames: int) -> np.ndarray:
        """(frames, ...); only these are read from the disk."""
        return np.array(np.load(self.path, mmap_mode="r")[self.first + start :][:frames])

    def unbroken_parts(self) -> list["EncodedClip"]:
        ends = itertools.pairwise([0, *self.gaps, self.frames])
        return [replace(self, first=first, frames=end - first, gaps=()) for first, end in ends]


@dataclass(frozen=True)
class LatentCache:
    """An entry is an .npy file. After its array comes a second, of its gaps, unless frames are taken as they are."""

    folder: Path
    encode: Encode
    encoder_id: str  # must change whenever `encode` would give another result
    height: int
    width: int
    frame_interval: int = 1
    read_depth: ReadDepth | None = None
    clean: bool = False  # this and `crop` are those of `Framing`
    crop: str = "auto"
    chunk_frames: int | None = None  # for an `encode` that takes frames together; only a part's last chunk has fewer

    def get(self, clip: Path, depth: Path | None = None) -> EncodedClip:
        """The clip's encoding, made now if it is missing or cut short."""
        content = content_digest(clip) + (annotation_digest(depth) if depth else "")
        key = repr((FORMAT_VERSION, content, self.encoder_id, self.height, self.width, self.frame_interval))
        key += f" cleaned, crop {self.crop}" if self.clean else ""
        path = self.folder / f"{hashlib.sha256(key.encode()).hexdigest()}.npy"
        try:
            return self._open(path, content)
        except (FileNotFoundError, EOFError, ValueError):
            pass
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        numbers: list[int] = []
        with staged(path, overwrite=True) as temporary:
            _write_array(self._encode_in_chunks(clip, depth, numbers), temporary)
            if self.clean:
                with temporary.open("ab") as file:
                    np.save(file, np.flatnonzero(np.diff(numbers) != self.frame_interval) + 1)
        return self._open(path, content)

    def _open(self, path: Path, content: str) -> EncodedClip:
        array = np.load(path, mmap_mode="r")
        with path.open("rb") as file:
            file.seek(array.offset + array.nbytes)
            gaps = np.load(file).tolist() if self.clean else []
        return EncodedClip(path, len(array), content, gaps=tuple(gaps))

    def _encode_in_chunks(self, clip: Path, depth: Path | None, numbers: list[int]) -> Iterator[np.ndarray]:
        """Adds each encoded frame's number in the source to `numbers`."""
        framed = FramedClip(clip, Framing(self.height, self.width, self.frame_interval, self.clean, self.crop))
        for message in framed.warnings:
            warnings.warn(message, stacklevel=2)
        items = framed.frames()
        if depth and self.read_depth:
            items = framed.annotated(items, self.read_depth(depth), depth)
        chunk_size = min(max(_PIXELS_PER_CALL // (self.height * self.width), 1), _MAX_FRAMES_PER_CALL)
        for chunk in _unbroken_chunks(items, self.chunk_frames or chunk_size, self.frame_interval):
            own_numbers, frames, *maps = zip(*chunk, strict=True)
            numbers += own_numbers
            encoded = self.encode(np.stack(frames), *(np.array(each, np.float32) for each in maps))
            parts = encoded.values() if isinstance(encoded, Mapping) else [encoded]
            if not all(np.isfinite(part).all() for part in parts):
                raise ValueError(f"encoding {clip} gave values that are not finite; try --precision fp32")
            yield _as_records(encoded) if isinstance(encoded, Mapping) else encoded
        if not numbers:
            raise UnusableClip(f"{clip} holds only blank frames")


def _unbroken_chunks(items: Iterable[tuple], size: int, interval: int) -> Iterator[list[tuple]]:
    """Up to `size` items at a time, never across a gap in their frame numbers."""
    for _, part in itertools.groupby(enumerate(items), lambda pair: pair[1][0] - pair[0] * interval):
        while chunk := [item for _, item in itertools.islice(part, size)]:
            yield chunk


def _as_records(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """One record for each frame."""
    fields = [(name, array.dtype, array.shape[1:]) for name, array in arrays.items()]
    records = np.empty(len(next(iter(arrays.values()))), fields)
    for name, array in arrays.items():
        records[name] = array
    return records


def _write_array(chunks: Iterator[np.ndarray], path: Path) -> None:
    """Joins chunks along their first axis into one .npy file, holding one at a time."""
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

"""Encodes each clip once and keeps the result on disk, under a name that is a hash of all that it depends on."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib import format as npy

from colofast.data.framing import FramedClip, Framing
from colofast.data.labels import Span
from colofast.data.masks import is_cropped_away, lesion_area, read_masks
from colofast.data.reading import UnusableClip, clip_files, visible_entries
from colofast.data.screening import REASONS, Dropped
from colofast.files import cache_folder, once_for_each_file, staged

if TYPE_CHECKING:
    import torch

# Part of every name. Raise it when frames are read, fitted or stored differently.
FORMAT_VERSION = 1
_PIXELS_PER_CALL = 2**21  # bounds the encoder's memory at any frame size
_MAX_FRAMES_PER_CALL = 16
_DROPPED = np.dtype([("first", int), ("last", int), ("frames", int), ("reason", "U8")])

# uint8 (frames, height, width, 3) -> (frames, ...), or several such arrays by name, which are read back as the fields
# of one. Where depth is read too, its second argument is fp32 (frames, height, width), cropped as the frames are.
Encode = Callable[..., np.ndarray | Mapping[str, np.ndarray]]
# What `Dataset.annotation(clip, "depth")` gives -> one (H, W) map for each of the clip's frames.
ReadDepth = Callable[[Path], Iterable[np.ndarray]]


class ScreenedOut(UnusableClip):
    """No frame of it is left."""

    def __init__(self, clip: Path, dropped: Sequence[Dropped]) -> None:
        super().__init__(f"{clip} gives no frame: {REASONS[dropped[0].reason]}")
        self.dropped = dropped


def default_cache_folder() -> Path:
    """Outside the run's folder, which people share: latents decode back to the patients' video."""
    return cache_folder() / "latents"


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


remembered_digest = once_for_each_file(content_digest)  # for a video that has many spans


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
    gaps: tuple[int, ...] = ()  # the places before which frames were skipped, or the scene changed
    dropped: tuple[Dropped, ...] = ()  # by screening

    def read(self, start: int, frames: int) -> np.ndarray:
        """(frames, ...); only these are read from the disk."""
        return np.array(np.load(self.path, mmap_mode="r")[self.first + start :][:frames])

    def unbroken_parts(self) -> list["EncodedClip"]:
        ends = itertools.pairwise([0, *self.gaps, self.frames])
        return [replace(self, first=first, frames=end - first, gaps=()) for first, end in ends]


@dataclass(frozen=True)
class LatentCache:
    """An entry is an .npy file. Unless frames are taken as they are, arrays of its gaps and dropped frames follow."""

    folder: Path
    encode: Encode
    encoder_id: str  # must change whenever `encode` would give another result
    framing: Framing
    read_depth: ReadDepth | None = None
    chunk_frames: int | None = None  # for an `encode` that takes frames together; only a part's last chunk has fewer

    def get(
        self, clip: Path, depth: Path | None = None, span: Span | None = None, masks: Path | None = None
    ) -> EncodedClip:
        """The clip's encoding, made now if it is missing or cut short. `masks` only tell whether the crop is fit."""
        framing = self.framing
        content = (remembered_digest if span and clip.is_file() else content_digest)(clip)
        content += (annotation_digest(depth) if depth else "") + (repr(span[:2]) if span else "")
        key = repr((FORMAT_VERSION, content, self.encoder_id, framing.height, framing.width, framing.frame_interval))
        key += f" cleaned, crop {framing.crop}" if framing.clean else ""
        key += f" screen {framing.screen} {framing.scenes}" if self._screens else ""
        key += f" masks {annotation_digest(masks)}" if masks else ""
        path = self.folder / f"{hashlib.sha256(key.encode()).hexdigest()}.npy"
        try:
            return self._open(path, content)
        except (FileNotFoundError, EOFError, ValueError):
            pass
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        framed, numbers = FramedClip(clip, framing, span), list[int]()
        with staged(path, overwrite=True) as temporary:
            _write_array(self._encode_in_chunks(framed, depth, numbers), temporary)
            own_masks = itertools.islice(read_masks(masks), numbers[0], numbers[-1] + 1) if masks else ()
            if is_cropped_away(lesion_area(mask, framed.box) for mask in own_masks):
                raise ScreenedOut(clip, [Dropped(numbers[0], numbers[-1], len(numbers), "lesion")])
            with temporary.open("ab") as file:
                if framing.clean or self._screens:
                    pairs = enumerate(itertools.pairwise(numbers), start=1)
                    np.save(file, np.array([place for place, pair in pairs if not framed.follows(*pair)], int))
                if self._screens:
                    np.save(file, np.array(framed.dropped, _DROPPED))
        return self._open(path, content)

    @property
    def _screens(self) -> bool:
        return self.framing.scenes or self.framing.screen != "none"

    def _open(self, path: Path, content: str) -> EncodedClip:
        array = np.load(path, mmap_mode="r")
        with path.open("rb") as file:
            file.seek(array.offset + array.nbytes)
            gaps = np.load(file).tolist() if self.framing.clean or self._screens else []
            dropped = np.load(file).tolist() if self._screens else []
        return EncodedClip(path, len(array), content, gaps=tuple(gaps), dropped=tuple(map(Dropped._make, dropped)))

    def _encode_in_chunks(self, framed: FramedClip, depth: Path | None, numbers: list[int]) -> Iterator[np.ndarray]:
        """Adds each encoded frame's number in the source to `numbers`."""
        items = framed.frames()
        if depth and self.read_depth:
            items = framed.annotated(items, self.read_depth(depth), depth)
        pixels = self.framing.height * self.framing.width
        for chunk in framed.runs(
            items, self.chunk_frames or min(max(_PIXELS_PER_CALL // pixels, 1), _MAX_FRAMES_PER_CALL)
        ):
            own_numbers, frames, *maps = zip(*chunk, strict=True)
            numbers += own_numbers
            encoded = self.encode(np.stack(frames), *(np.array(each, np.float32) for each in maps))
            parts = encoded.values() if isinstance(encoded, Mapping) else [encoded]
            if not all(np.isfinite(part).all() for part in parts):
                raise ValueError(f"encoding {framed.path} gave values that are not finite; try --precision fp32")
            yield _as_records(encoded) if isinstance(encoded, Mapping) else encoded
        if not numbers and framed.dropped:
            raise ScreenedOut(framed.path, framed.dropped)
        if not numbers:
            raise UnusableClip(f"{framed.path} holds only blank frames")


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

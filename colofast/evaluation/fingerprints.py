"""Fingerprints of frames, which survive re-encoding, resizing, blur, noise and changes of colour or brightness."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from colofast.data.field_of_view import Box

SIDE = 32
_FRAMES_AT_ONCE, _QUERIES_AT_ONCE = 256, 8192


def _gaussian(sigma: float) -> Tensor:
    places = torch.arange(SIDE, dtype=torch.float32, device="cpu")
    return (-(places[:, None] - places).square() / (2 * sigma**2)).softmax(1)


# In thumbnail pixels. Finer detail is a codec's noise, and coarser is the lighting that all endoscopy shares.
_FINE, _COARSE, _NEIGHBOURHOOD = _gaussian(0.7), _gaussian(2.0), _gaussian(3.0)
_NOISE, _BLANK = 1.0, 0.02  # in grey levels


def fingerprints(frames: Iterable[np.ndarray], boxes: Sequence[Box]) -> Iterator[Tensor]:
    """Yields (frames, boxes, SIDE²) for some hundreds of uint8 (height, width, 3) frames at a time.

    The dot product of two fingerprints is the correlation of their detail. A blank frame matches nothing.
    """
    thumbnails = (_thumbnails(frame, boxes) for frame in frames)
    while batch := list(islice(thumbnails, _FRAMES_AT_ONCE)):
        grey = torch.from_numpy(np.stack(batch))
        detail = _blur(grey, _FINE) - _blur(grey, _COARSE)
        # Every region counts alike, or a border or a highlight would outweigh the tissue.
        levelled = (detail / (_blur(detail.square(), _NEIGHBOURHOOD).sqrt() + _NOISE)).flatten(2)
        has_detail = detail.flatten(2).std(2, keepdim=True) > _BLANK
        yield F.normalize(levelled - levelled.mean(2, keepdim=True), dim=2) * has_detail


def _orientations(prints: Tensor) -> Iterator[Tensor]:
    """(count, SIDE²) fingerprints as they would be of the frames mirrored and turned, in all eight ways."""
    squares = prints.unflatten(1, (SIDE, SIDE))
    for side in (squares, squares.mT):
        for turns in range(4):
            yield side.rot90(turns, (1, 2)).flatten(1)


def _blur(images: Tensor, kernel: Tensor) -> Tensor:
    return kernel @ images @ kernel.T


def _thumbnails(frame: np.ndarray, boxes: Sequence[Box]) -> np.ndarray:
    grey = Image.fromarray(frame).convert("F")
    crops = (grey.crop(box.in_pixels(*grey.size)) for box in boxes)
    return np.stack([np.asarray(crop.resize((SIDE, SIDE), Image.Resampling.BILINEAR)) for crop in crops])


class Query(NamedTuple):
    video: str
    group: str | None  # real clips of this group are not searched
    prints: Tensor  # (frames, SIDE²)


class Search:
    """For each frame of the query clips, the most similar real frame so far."""

    def __init__(self, queries: Sequence[Query], device: torch.device | str) -> None:
        self.lengths = [len(query.prints) for query in queries]
        self.prints = torch.cat([query.prints for query in queries]).to(device)
        groups = [query.group for query in queries]
        self.group_numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
        numbers = torch.tensor([self.group_numbers[group] for group in groups])
        self.groups = numbers.repeat_interleave(torch.tensor(self.lengths)).to(device)
        self.similarity = torch.full((len(self.prints),), -1.0, device=device)
        self.clip, self.frame = torch.zeros_like(self.groups), torch.zeros_like(self.groups)

    def compare(self, clip: int, group: str, batches: Iterable[Tensor]) -> None:
        allowed, start = self.groups != self.group_numbers.get(group, -1), 0
        for batch in batches:  # (frames, views, SIDE²)
            views = torch.stack(list(_orientations(batch.flatten(0, 1).to(self.prints.device))), 1).flatten(0, 1)
            best = [(part @ views.T).max(1) for part in self.prints.split(_QUERIES_AT_ONCE)]
            similarity, view = (torch.cat(parts) for parts in zip(*best, strict=True))
            better = allowed & (similarity > self.similarity)
            self.similarity = torch.where(better, similarity, self.similarity)
            self.frame = torch.where(better, start + view // (len(views) // len(batch)), self.frame)
            self.clip.masked_fill_(better, clip)
            start += len(batch)

    def best(self) -> Iterable[tuple[float, int, int, int]]:
        """For each query clip: the similarity, its own frame, the real clip and that clip's frame."""
        columns = (column.cpu().split(self.lengths) for column in (self.similarity, self.clip, self.frame))
        for similarity, clip, frame in zip(*columns, strict=True):
            own = int(similarity.argmax())
            yield float(similarity[own]), own, int(clip[own]), int(frame[own])

"""Latents to frames on the host, while the GPU gets on with the next clip."""

import functools
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from colofast.models import FrameCodec
from colofast.sampling import GraphCache

MAX_CHUNKS_IN_FLIGHT = 8  # each holds pinned memory, which the system cannot page out


@functools.cache
def _decoding_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # someone is waiting for these frames, and not yet for the next


def empty_video(codec: FrameCodec, shape: Sequence[int]) -> Tensor:
    """Room on the host for the frames of (clips, frames, channels, h, w) latents."""
    size = (shape[3] * codec.downscale, shape[4] * codec.downscale, 3)
    return torch.empty((*shape[:2], *size), dtype=torch.uint8, device="cpu")


class Decoding:
    """Starts to decode `latents` into `video`: on a GPU, on a CUDA stream apart from the model's."""

    def __init__(self, codec: FrameCodec, graphs: GraphCache | None, latents: Tensor, video: Tensor) -> None:
        self.latents, self._video, self._codec = latents, video, codec
        self._is_half = codec.is_half  # an earlier clip may find that it overflows before this one is read
        self._finite_chunks: list[Tensor] = []  # on the host; each lands with its chunk's frames
        self._in_flight: deque[tuple[Tensor, Tensor, torch.cuda.Event | None]] = deque()

        side = _decoding_stream(latents.device) if latents.is_cuda else None
        if side is not None:
            side.wait_stream(torch.cuda.current_stream(latents.device))
            latents.record_stream(side)  # or dropping this object would hand their memory to the next clip
        with nullcontext() if side is None else torch.cuda.stream(side):
            decoder = codec if graphs is None else graphs.bind(codec)
            self._finite = latents.isfinite().all().to("cpu", non_blocking=side is not None)
            chunks = codec.split(latents.flatten(0, 1))
            for chunk, destination in zip(chunks, self._video.flatten(0, 1).split(len(chunks[0])), strict=True):
                self._land(keep=MAX_CHUNKS_IN_FLIGHT - 1)
                # From a GPU, into pinned memory.
                staged, is_finite = (x.to("cpu", non_blocking=side is not None) for x in decoder(chunk))
                self._finite_chunks.append(is_finite)
                self._in_flight.append((staged, destination, None if side is None else side.record_event()))

    def frames(self) -> np.ndarray:
        """Waits for uint8 (clips, frames, height, width, 3)."""
        self._land(keep=0)
        if not self._finite:
            raise ValueError(
                "sampling gave NaN or infinity: the weights are damaged, or overflow this precision; try bf16 or fp32"
            )
        if self._is_half and not all(self._finite_chunks):
            self._video.flatten(0, 1).copy_(self._codec.widened().decode(self.latents.flatten(0, 1)))
            self._finite_chunks.clear()
        self._codec.check_finite(self._finite_chunks)
        return self._video.numpy()

    def _land(self, keep: int) -> None:
        while len(self._in_flight) > keep:
            staged, destination, copied = self._in_flight.popleft()
            if copied is not None:
                copied.synchronize()
            destination.copy_(staged)


def overlaps(device: torch.device) -> bool:
    """Whether work on `device` goes on while Python does something else."""
    return device.type == "cuda"

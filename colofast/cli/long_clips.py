"""`colofast generate` for more frames than a model was trained on: a stream goes straight into the file."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

MAX_FRAMES = 1_000_000
MAX_SHEET_FRAMES = 256  # a sheet is one image, which has to be held whole


def needs_stream(pipe: Any, frames: int | None) -> bool:
    return hasattr(pipe, "stream") and frames is not None and frames > pipe.model.config.frames


def stream_clips(
    pipe: Any, output: Path, *, num_frames: int, generator: Sequence[Any], progress: bool, **options: Any
) -> list[Iterator[Any]]:
    """An iterator of frames for each generator. Nothing is made until one is read."""
    from colofast.data.writing import is_sheet
    from colofast.pipelines.base import check_clip_count, sampling_bar

    if num_frames > MAX_FRAMES:
        raise ValueError(f"--frames must be from 1 to {MAX_FRAMES}, not {num_frames}; `colofast live` has no end")
    if is_sheet(output) and num_frames > MAX_SHEET_FRAMES:
        raise ValueError(f"a contact sheet holds up to {MAX_SHEET_FRAMES} frames, not {num_frames}; write an .mp4")
    streams = [pipe.stream(generator=own, **options) for own in generator]
    if is_sheet(output):
        check_clip_count(len(streams), num_frames, streams[0].height, streams[0].width)

    def frames_of(stream: Any) -> Iterator[Any]:
        with stream, sampling_bar(islice(stream, num_frames), progress, "frame", num_frames) as frames:
            yield from frames

    return [frames_of(stream) for stream in streams]

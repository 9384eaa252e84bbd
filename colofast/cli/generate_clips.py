"""`colofast generate` for a clip or a few. One that is longer than the model's own streams straight into its file."""

import secrets
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from colofast.cli.options import Request, parse_labels
from colofast.cli.terminal import say
from colofast.options import ClipOptions, options_of
from colofast.progress import progress_bar

if TYPE_CHECKING:
    from colofast.pipelines import Pipeline

MAX_FRAMES = 1_000_000
MAX_SHEET_FRAMES = 256  # a sheet is one image, which has to be held whole


def write_clips(request: Request, asked: ClipOptions) -> None:
    import torch

    from colofast.data.labels import name_some
    from colofast.data.writing import check_fps, output_paths, save_clips, save_streams

    if asked.side_by_side and "depth" not in request.given:
        raise ValueError("--side-by-side shows depth beside the video, so it needs --depth")
    output_paths(request.output, asked.clips, overwrite=request.overwrite)
    if request.fps is not None:
        check_fps(request.fps)
    pipe = request.load()
    sampling, labels = request.sampling(pipe), parse_labels(request.labels, pipe.model.config.classes)
    seed = secrets.randbelow(2**31) if request.seed is None else request.seed
    arguments: dict[str, Any] = {
        **({"label": labels} if labels else {}),
        **sampling.arguments(),
        **request.shape,
        "generator": [torch.Generator().manual_seed(seed + number) for number in range(asked.clips)],
        "progress": request.progress,
    }
    # The file's comment records these, so that it can be made again.
    settings = [
        (name, getattr(sampling, name)) for name, each in options_of(type(sampling)).items() if not each.is_private
    ]
    facts = [*labels.items(), ("seed", seed), ("clips", asked.clips), *settings, ("fp8", pipe.fp8 or None)]
    details = " ".join(f"{name}={x:g}" if isinstance(x, float) else f"{name}={x}" for name, x in facts if x is not None)
    saving: dict[str, Any] = {"fps": request.fps or pipe.fps, "details": details, "overwrite": request.overwrite}
    if pipe.needs_stream(arguments["num_frames"]):
        written = save_streams(_streams(pipe, request.output, **arguments), request.output, **saving)
    else:
        result: Any = pipe(**arguments, num_clips=asked.clips)
        written = save_clips(result.side_by_side() if asked.side_by_side else result.frames, request.output, **saving)
    say(f"Wrote {name_some([str(path) for path in written])} (seed {seed})")


def _streams(
    pipe: "Pipeline", output: Path, *, num_frames: int, generator: Sequence[Any], progress: bool, **options: Any
) -> list[Iterator[Any]]:
    """An iterator of frames for each generator. Nothing is made until one is read."""
    from colofast.data.writing import is_sheet
    from colofast.pipelines.base import check_clip_count

    if num_frames > MAX_FRAMES:
        raise ValueError(f"--frames must be from 1 to {MAX_FRAMES}, not {num_frames}; `colofast live` has no end")
    if is_sheet(output) and num_frames > MAX_SHEET_FRAMES:
        raise ValueError(f"a contact sheet holds up to {MAX_SHEET_FRAMES} frames, not {num_frames}; write an .mp4")
    streams = [pipe.stream(generator=own, **options) for own in generator]
    if is_sheet(output):
        check_clip_count(len(streams), num_frames, streams[0].height, streams[0].width)

    def frames_of(stream: Any) -> Iterator[Any]:
        with stream, progress_bar("Sampling", num_frames, show=progress, lasting=False) as frame_done:
            for frame in islice(stream, num_frames):
                yield frame
                frame_done()

    return [frames_of(stream) for stream in streams]

"""`colofast generate`."""

import inspect
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from colofast.cli.generate_dataset import (
    Balance,
    BatchSize,
    By,
    CopyCheck,
    Lossless,
    PerClass,
    Source,
    wants_dataset,
    write_synthetic_dataset,
)
from colofast.cli.long_clips import needs_stream, stream_clips
from colofast.cli.options import (
    ColoDiffSampler,
    Device,
    Fp8,
    Labels,
    Overwrite,
    Precision,
    Quiet,
    parse_device,
    parse_labels,
    parse_precision,
    parse_size,
)
from colofast.cli.terminal import say

_MAX_SEED = 2**32 - 1  # torch's CPU generator ignores higher bits
# An option -> the pipeline's argument. A model takes those that its pipeline has, with the pipeline's defaults.
_SAMPLING_OPTIONS = {
    "steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "sampler": "sampler",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    **{name: name for name in ("depth", "image", "depth_model", "inverse_depth", "depth_start")},
}
_PATH_OPTIONS = ("depth", "image", "depth_model")  # kept out of files' comments: a path can name a patient


def generate(
    context: typer.Context,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", help="An .mp4, a .gif, a .png or .jpg contact sheet, or a folder of frames."),
    ],
    model: Annotated[
        str, typer.Option("--model", "-m", help="A run, a model folder, a Hub id, an EndoGen file or a built-in name.")
    ] = "demo",
    label: Labels = None,
    depth: Annotated[
        Path | None, typer.Option(help="DepthPilot: a folder of depth maps, a .npy or TIFF file, or a depth video.")
    ] = None,
    image: Annotated[
        Path | None, typer.Option(help="DepthPilot: the reference image, or a video or folder that starts with it.")
    ] = None,
    depth_model: Annotated[
        str | None, typer.Option(help="DepthPilot: an estimator, by folder or Hub id; --depth is then colour video.")
    ] = None,
    inverse_depth: Annotated[
        bool | None, typer.Option(help="DepthPilot: larger values mean nearer. [default: no, or the estimator's]")
    ] = None,
    depth_start: Annotated[
        int | None, typer.Option(min=0, help="DepthPilot: the first frame of --depth to use. [default: 0]")
    ] = None,
    side_by_side: Annotated[
        bool, typer.Option("--side-by-side", help="DepthPilot: show the depth to the left of the video.")
    ] = False,
    base: Annotated[str | None, typer.Option(help="DepthPilot: stands in for the recorded base.")] = None,
    size: Annotated[str | None, typer.Option(help="WIDTHxHEIGHT. [default: as trained]")] = None,
    frames: Annotated[
        int | None, typer.Option(min=1, help="Frames in a clip; ColoDiff streams long ones. [default: as trained]")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Denoising steps. [default: 10; DepthPilot 25]")] = None,
    guidance: Annotated[
        float | None, typer.Option(help="Above 1, follows the label or image harder. [default: 1; DepthPilot 3]")
    ] = None,
    sampler: Annotated[
        Literal[ColoDiffSampler, "euler"] | None,
        typer.Option(help="How each step is taken. DepthPilot has euler and dpm++. [default: dpm++; DepthPilot euler]"),
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="EndoGen: 0 takes the likeliest token. [default: 1]")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(help="EndoGen: draw among this many likeliest tokens. [default: 2000]")
    ] = None,
    top_p: Annotated[
        float | None, typer.Option(help="EndoGen: draw among the likeliest that hold this share. [default: 1]")
    ] = None,
    tokenizer: Annotated[str | None, typer.Option(help="EndoGen: stands in for the recorded tokenizer.")] = None,
    clips: Annotated[int, typer.Option(min=1, max=1024, help="Clips to make in one batch, from seeds in a row.")] = 1,
    per_class: PerClass = None,
    balance: Balance = None,
    source: Source = None,
    by: By = None,
    batch_size: BatchSize = None,
    lossless: Lossless = False,
    copy_check: CopyCheck = True,
    seed: Annotated[int | None, typer.Option(min=0, max=_MAX_SEED, help="[default: a new one, shown]")] = None,
    fps: Annotated[float | None, typer.Option(help="Frames per second. [default: as trained]")] = None,
    device: Device = None,
    precision: Annotated[Precision | None, typer.Option(help="[default: half on a GPU, fp32 on a CPU]")] = None,
    fp8: Fp8 = False,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
) -> None:
    """Write a synthetic clip of the class, or from the depth, asked for; or a whole dataset of them."""
    height, width = (None, None) if size is None else parse_size(size)

    def load_model() -> tuple[Any, dict[str, Any], dict[str, Any]]:
        """The pipeline, its settings by option, and those with the size as its arguments."""
        from colofast.pipelines import load

        pipe = load(model, parse_device(device), parse_precision(precision), fp8=fp8, tokenizer=tokenizer, base=base)
        settings = _sampling_settings(pipe, context.params)
        sampling = {_SAMPLING_OPTIONS[option]: value for option, value in settings.items()}
        return pipe, settings, sampling | {"height": height, "width": width, "num_frames": frames}

    if wants_dataset(context.params):
        write_synthetic_dataset(context.params, load_model)
        return
    seed = secrets.randbelow(2**31) if seed is None else seed

    import torch

    from colofast.data.dataset import name_some
    from colofast.data.writing import check_fps, output_paths, save_clips, save_streams

    if side_by_side and depth is None:
        raise ValueError("--side-by-side shows depth beside the video, so it needs --depth")
    output_paths(output, clips, overwrite=overwrite)
    if fps is not None:
        check_fps(fps)
    pipe, settings, sampling = load_model()
    labels = parse_labels(label or [], getattr(pipe.model.config, "attributes", {}))
    arguments = {
        **({"label": labels} if labels else {}),
        **sampling,
        "generator": [torch.Generator().manual_seed(seed + number) for number in range(clips)],
        "progress": not quiet,
    }
    recorded = {name: value for name, value in settings.items() if name not in _PATH_OPTIONS and value is not None}
    details = _describe(labels, {"seed": seed, "clips": clips}, recorded, {"fp8": True} if fp8 else {})
    if needs_stream(pipe, frames):
        streams = stream_clips(pipe, output, **arguments)
        written = save_streams(streams, output, fps=fps or pipe.fps, details=details, overwrite=overwrite)
    else:
        result = pipe(**arguments, num_clips=clips)
        video = result.side_by_side() if side_by_side else result.frames
        written = save_clips(video, output, fps=fps or result.fps, details=details, overwrite=overwrite)
    say(f"Wrote {name_some([str(path) for path in written])} (seed {seed})")


def _sampling_settings(pipe: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The value of each sampling option that this pipeline has. One that it lacks is refused, not ignored."""
    parameters, settings = inspect.signature(pipe).parameters, {}
    for option, argument in _SAMPLING_OPTIONS.items():
        if argument in parameters:
            settings[option] = parameters[argument].default if given[option] is None else given[option]
        elif given[option] is not None:
            model_class = type(pipe).__name__.removesuffix("Pipeline")
            raise ValueError(f"--{option.replace('_', '-')} does not apply to {model_class}; leave it out")
    return settings


def _describe(*groups: Mapping[str, Any]) -> str:
    """What a file's comment records, so that it can be made again."""
    pairs = [pair for group in groups for pair in group.items()]
    return " ".join(f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}" for name, value in pairs)

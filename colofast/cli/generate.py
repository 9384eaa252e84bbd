"""`colofast generate`."""

import inspect
import secrets
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from colofast.cli.options import Device, Overwrite, Precision, Quiet, parse_device, parse_precision, parse_size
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
}


def generate(
    context: typer.Context,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", help="An .mp4, a .gif, a .png or .jpg contact sheet, or a folder of frames."),
    ],
    model: Annotated[
        str, typer.Option("--model", "-m", help="A run, a model folder, a Hub id, an EndoGen file or a built-in name.")
    ] = "demo",
    label: Annotated[
        list[str] | None, typer.Option(help="VALUE, or ATTRIBUTE=VALUE; repeat it for each attribute.")
    ] = None,
    size: Annotated[str | None, typer.Option(help="WIDTHxHEIGHT. [default: as trained]")] = None,
    frames: Annotated[int | None, typer.Option(min=1, help="Frames in a clip. [default: as trained]")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Denoising steps. [default: 10 for ColoDiff]")] = None,
    guidance: Annotated[
        float | None, typer.Option(help="Above 1, follows the label harder at twice the work. [default: 1]")
    ] = None,
    sampler: Annotated[
        Literal["ddim", "ancestral"] | None, typer.Option(help="ColoDiff: how each step is taken. [default: ddim]")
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
    seed: Annotated[int | None, typer.Option(min=0, max=_MAX_SEED, help="[default: a new one, shown]")] = None,
    fps: Annotated[float | None, typer.Option(help="Frames per second. [default: as trained]")] = None,
    device: Device = None,
    precision: Annotated[Precision | None, typer.Option(help="[default: half on a GPU, fp32 on a CPU]")] = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
) -> None:
    """Write a synthetic clip of the class asked for."""
    height, width = (None, None) if size is None else parse_size(size)
    seed = secrets.randbelow(2**31) if seed is None else seed

    import torch

    from colofast.data.dataset import name_some
    from colofast.data.writing import check_fps, output_paths, save_clips
    from colofast.pipelines import load

    output_paths(output, clips, overwrite=overwrite)
    if fps is not None:
        check_fps(fps)
    pipe = load(model, device=parse_device(device), dtype=parse_precision(precision), tokenizer=tokenizer)
    settings = _sampling_settings(pipe, context.params)
    labels = _merge_labels(label or [], getattr(pipe.model.config, "attributes", {}))
    result = pipe(
        **({"label": labels} if labels else {}),
        **{_SAMPLING_OPTIONS[option]: value for option, value in settings.items()},
        height=height,
        width=width,
        num_frames=frames,
        num_clips=clips,
        generator=[torch.Generator().manual_seed(seed + number) for number in range(clips)],
        progress=not quiet,
    )
    details = _describe(labels, {"seed": seed, "clips": clips}, settings)
    written = save_clips(result.frames, output, fps=fps or result.fps, details=details, overwrite=overwrite)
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


def _merge_labels(texts: Sequence[str], attributes: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Each `--label` as attribute and value. A value that itself holds `=` is taken whole."""
    from colofast.pipelines.labels import label_indices

    merged: dict[str, str] = {}
    for text in (unicodedata.normalize("NFC", text) for text in texts):
        name, equals, value = text.partition("=")
        is_bare = not equals or any(text in values for values in attributes.values())
        indices = label_indices(text if is_bare else {name: value}, attributes)
        for (attribute, values), index in zip(attributes.items(), indices, strict=True):
            if index < len(values) and merged.setdefault(attribute, values[index]) != values[index]:
                raise ValueError(f"{attribute} cannot be both {merged[attribute]} and {values[index]}; give one")
    return merged

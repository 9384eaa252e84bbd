"""`colofast generate`."""

import secrets
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer

from colofast.cli.options import Device, Overwrite, Precision, Quiet, parse_device, parse_precision, parse_size
from colofast.cli.terminal import say

_MAX_SEED = 2**32 - 1  # torch's CPU generator ignores higher bits


def generate(
    model: Annotated[str, typer.Option("--model", "-m", help="A run, a model folder or a Hub id.")],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", help="An .mp4, a .gif, a .png or .jpg contact sheet, or a folder of frames."),
    ],
    label: Annotated[
        list[str] | None, typer.Option(help="VALUE, or ATTRIBUTE=VALUE; repeat it for each attribute.")
    ] = None,
    size: Annotated[str | None, typer.Option(help="WIDTHxHEIGHT. [default: as trained]")] = None,
    frames: Annotated[int | None, typer.Option(min=1, help="Frames in a clip. [default: as trained]")] = None,
    steps: Annotated[int, typer.Option(min=1, help="Denoising steps.")] = 10,
    guidance: Annotated[float, typer.Option(help="Above 1, follows the label harder at twice the work.")] = 1.0,
    sampler: Annotated[Literal["ddim", "ancestral"], typer.Option(help="How each step is taken.")] = "ddim",
    clips: Annotated[int, typer.Option(min=1, max=1024, help="Clips to make in one batch, from seeds in a row.")] = 1,
    seed: Annotated[int | None, typer.Option(min=0, max=_MAX_SEED, help="[default: a new one, shown]")] = None,
    fps: Annotated[float | None, typer.Option(help="Frames per second. [default: as trained]")] = None,
    device: Device = None,
    precision: Annotated[Precision | None, typer.Option(help="[default: fp16 on a GPU, fp32 on a CPU]")] = None,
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
    pipe = load(model, device=parse_device(device), dtype=parse_precision(precision))
    labels = _merge_labels(label or [], pipe.model.config.attributes)
    result = pipe(
        label=labels,
        height=height,
        width=width,
        num_frames=frames,
        num_inference_steps=steps,
        guidance_scale=guidance,
        sampler=sampler,
        num_clips=clips,
        generator=[torch.Generator().manual_seed(seed + number) for number in range(clips)],
        progress=not quiet,
    )
    details = " ".join(f"{name}={value}" for name, value in labels.items())
    details += f" seed={seed} clips={clips} steps={steps} guidance={guidance:g} sampler={sampler}"
    written = save_clips(result.frames, output, fps=fps or result.fps, details=details.strip(), overwrite=overwrite)
    say(f"Wrote {name_some([str(path) for path in written])} (seed {seed})")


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

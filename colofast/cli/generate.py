"""`colofast generate`: the options of every model, and the choice between its two jobs."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from colofast.cli import options as shared
from colofast.cli.generate_clips import write_clips
from colofast.cli.generate_dataset import write_dataset
from colofast.cli.options import Request
from colofast.options import ClipOptions, DatasetOptions, Option, as_flag, options_of
from colofast.specs import SPECS

_MAX_SEED = 2**32 - 1  # torch's CPU generator ignores higher bits


def generate(
    output: Annotated[Path, shared.output("An .mp4, a .gif, a .png or .jpg contact sheet, or a folder of frames.")],
    model: shared.ModelName = "demo",
    label: shared.Labels = None,
    size: shared.Size = None,
    frames: Annotated[
        int | None, typer.Option(min=1, help="Frames in a clip; ColoDiff streams long ones. [default: as trained]")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=_MAX_SEED, help="[default: a new one, shown]")] = None,
    fps: Annotated[float | None, typer.Option(help="Frames per second. [default: as trained]")] = None,
    device: shared.Device = None,
    precision: shared.RunPrecision = None,
    fp8: shared.Fp8 = False,
    overwrite: shared.Overwrite = False,
    quiet: shared.Quiet = False,
    **options: Any,
) -> None:
    """Write a synthetic clip of the class, or from the depth, asked for; or a whole dataset of them."""
    for_clips, for_dataset = (shared.taken(options, options_of(job)) for job in (ClipOptions, DatasetOptions))
    load = partial(shared.load_pipeline, model, device, precision, fp8, **shared.taken(options, shared.part_options()))
    height, width = (None, None) if size is None else shared.parse_size(size)
    shape = {"height": height, "width": width, "num_frames": frames}
    request = Request(load, label or [], options, shape, output, seed, fps, overwrite, progress=not quiet)
    if for_dataset.keys() & {"per_class", "balance"}:
        per_clip = [each.name for each in _sampling_options() if each.is_per_clip and each.name in options]
        if misplaced := [*for_clips, *per_clip]:
            raise ValueError(f"{as_flag(misplaced[0])} does not apply to a dataset; leave it out")
        write_dataset(request, DatasetOptions(**for_dataset), model, device)
    elif misplaced := [name for name in for_dataset if name != "copy_check"]:
        raise ValueError(f"{as_flag(misplaced[0])} needs --per-class or --balance")
    else:
        write_clips(request, ClipOptions(**for_clips))


def _sampling_options() -> Iterator[Option]:
    """Those of all models. One that several have takes any of their choices, and shows each one's default."""
    owners: dict[str, dict[str, Option]] = defaultdict(dict)
    for spec in SPECS.values():
        for name, option in options_of(spec.sampling).items():
            owners[name][spec.name] = option
    for own in owners.values():
        (model, first), *others = own.items()
        choices = tuple(dict.fromkeys(choice for option in own.values() for choice in option.choices))
        defaults = "; ".join(f"{name} {shared.shown_default(option)}" for name, option in own.items())
        merged = replace(first, shown=defaults) if others else replace(first, help=f"{model}: {first.help}")
        yield replace(merged, hint=Literal[choices]) if choices else merged


def generate_command() -> shared.Command:
    jobs = [*options_of(ClipOptions).values(), *options_of(DatasetOptions).values()]
    return shared.with_options(generate, [*_sampling_options(), *jobs, *shared.part_options().values()])

"""`colofast generate` with `--per-class` or `--balance`: a whole dataset, where it would otherwise write a clip."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from colofast.cli.options import parse_device, parse_labels
from colofast.cli.terminal import say

PerClass = Annotated[int | None, typer.Option(min=1, help="Write a dataset, with this many clips of each class.")]
Balance = Annotated[
    Path | None, typer.Option(help="Write a dataset that brings each class of this one level with its largest.")
]
Source = Annotated[
    Path | None, typer.Option(help="Dataset: real clips that give --per-class its classes, and DepthPilot its depth.")
]
By = Annotated[
    list[str] | None, typer.Option(help="Dataset: an attribute whose values are the classes; repeat it. [default: all]")
]
BatchSize = Annotated[int | None, typer.Option(min=1, help="Dataset: clips that a process makes at once. [default: 8]")]
Lossless = Annotated[bool, typer.Option("--lossless", help="Dataset: store PNG frames, not mp4 files.")]
CopyCheck = Annotated[
    bool, typer.Option(help="Dataset: replace clips that copy the training data, if that is at hand.")
]

_FOR_DATASETS = ("source", "by", "batch_size", "lossless")
_FOR_CLIPS = ("depth", "image", "depth_start", "side_by_side")


def wants_dataset(given: Mapping[str, Any]) -> bool:
    """Refuses the options that belong to the other kind of output."""
    wanted = given["per_class"] is not None or given["balance"] is not None
    misplaced = [name for name in (_FOR_CLIPS if wanted else _FOR_DATASETS) if given[name]]
    if wanted and given["clips"] != 1:
        misplaced.append("clips")
    if misplaced:
        reason = "does not apply to a dataset; leave it out" if wanted else "needs --per-class or --balance"
        raise ValueError(f"--{misplaced[0].replace('_', '-')} {reason}")
    if given["balance"] and (given["per_class"] or given["source"]):
        raise ValueError("--balance sets the classes and their counts itself; leave out --per-class and --source")
    return wanted


def write_synthetic_dataset(given: Mapping[str, Any], load: Callable[[], tuple[Any, Any, dict[str, Any]]]) -> None:
    """`given` is the command's options. `load` gives the pipeline first, and its sampling arguments last."""
    from colofast.synthesis import generate_dataset
    from colofast.synthesis.copies import open_source
    from colofast.synthesis.folder import SyntheticFolder
    from colofast.synthesis.makers import label_attributes
    from colofast.training.lineage import trace_lineage
    from colofast.training.session import join_processes

    SyntheticFolder(given["output"], given["overwrite"])  # refuses a taken folder before the model has loaded
    real = given["balance"] or given["source"]
    source = open_source(real, trace_lineage(given["model"])) if real else None
    processes, _ = join_processes(parse_device(given["device"]))  # first: it makes each one's own GPU the current one
    pipe, _, sampling = load()
    sampling["sampler"] = given["sampler"]  # not the default in its place: a stopped dataset has its own
    generate_dataset(
        pipe,
        given["output"],
        balance=given["balance"] is not None,
        source=source,
        label=parse_labels(given["label"] or [], label_attributes(pipe, source)),
        progress=not given["quiet"],
        **{name: given[name] for name in ("model", "per_class", "seed", "lossless", "fps", "copy_check", "overwrite")},
        **{name: given[name] for name in ("by", "batch_size") if given[name]},
        **{name: value for name, value in sampling.items() if name not in _FOR_CLIPS},
    )
    if processes.is_main_process:
        say(f"{given['output']} is finished; its manifest.csv lists its synthetic clips")
    processes.end_training()  # closes the process group

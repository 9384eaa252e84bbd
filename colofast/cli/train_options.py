"""The options that every `train` command has, and how a model's own are joined to them."""

import inspect
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from colofast.cli.options import (
    AttributeNames,
    Clean,
    Crop,
    Device,
    LabelTable,
    Layout,
    Patient,
    Precision,
    Quiet,
    Screen,
    parse_device,
    parse_size,
)


def option(description: str, default: object = None) -> Any:
    """Options are None unless given, so that a resumed run keeps its own values. The help shows the real default."""
    return typer.Option(help=description if default is None else f"{description} [default: {default}]")


def _shared(
    data: Annotated[Path, typer.Argument(help="Class folders of videos or frame folders, or a dataset.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The run's folder.")],
    config: Annotated[str | None, option("A TOML file of options, or a paper's, such as colodiff.")] = None,
    preset: Annotated[str | None, option("The model's size.")] = None,
    init: Annotated[str | None, option("Start from a run or a model folder.")] = None,
    size: Annotated[str | None, option("WIDTHxHEIGHT.", "--init's, else 128x128")] = None,
    frames: Annotated[int | None, option("Frames in a clip.", "--init's, else 16")] = None,
    frame_interval: Annotated[int | None, option("Use every Nth frame of the source.", 1)] = None,
    crop: Crop = None,
    clean: Clean = None,
    screen: Screen = None,
    labels: LabelTable = None,
    layout: Layout = None,
    attributes: AttributeNames = None,
    patient: Patient = None,
    balance: Annotated[bool | None, option("Draw every class equally often.", "no-balance")] = None,
    holdout: Annotated[float | None, option("Share of groups to hold out.", "the split column, else 0.1")] = None,
    steps: Annotated[int | None, option("The step to stop at.", 10000)] = None,
    epochs: Annotated[float | None, option("Passes over the clips, in place of --steps.")] = None,
    batch_size: Annotated[int | None, option("Clips in a step, over all processes.", 8)] = None,
    accumulation_steps: Annotated[int | None, option("Parts that a process takes its share of a step in.", 1)] = None,
    optimizer: Annotated[
        Literal["adamw", "muon"] | None, option("muon takes the linear layers, and AdamW the rest.", "adamw")
    ] = None,
    learning_rate: Annotated[float | None, option("The highest learning rate.", 0.0001)] = None,
    warmup_steps: Annotated[int | None, option("Steps over which the learning rate rises.", 0)] = None,
    decay_steps: Annotated[int | None, option("Last steps, over which the learning rate falls to 0.", 0)] = None,
    weight_decay: Annotated[float | None, option("Decoupled decay, on matrices.", 0.0)] = None,
    max_grad_norm: Annotated[float | None, option("Clip gradients to this norm; 0 does not.", 1.0)] = None,
    ema_decay: Annotated[float | None, option("Decay of the saved weight average, once warm.", 0.9999)] = None,
    precision: Annotated[Precision | None, option("Of the activations.", "bf16 on a GPU, fp32 on a CPU")] = None,
    gradient_checkpointing: Annotated[bool | None, option("Recompute activations, to save memory.")] = None,
    seed: Annotated[int | None, option("Seeds the weights, the order of clips and all noise.", 0)] = None,
    log_every: Annotated[int | None, option("Steps between rows of log.csv.", 50)] = None,
    save_every: Annotated[int | None, option("Steps between checkpoints.", 1000)] = None,
    validation_samples: Annotated[int | None, option("Held-out samples scored at each checkpoint.", 64)] = None,
    patience: Annotated[int | None, option("Stop after this many checkpoints with no gain; 0 never does.", 0)] = None,
    sample_every: Annotated[int | None, option("Steps between TensorBoard's clips; 0 makes none.", 1000)] = None,
    sample_clips: Annotated[int | None, option("How many of those.", 2)] = None,
    cache: Annotated[Path | None, option("Where encoded clips are kept.", "~/.cache/colofast/latents")] = None,
    device: Device = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the run's last whole checkpoint.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in the output folder.")] = False,
    quiet: Quiet = False,
) -> None:
    """Only its signature is used. But for `size`, `device` and `quiet`, the names are the library's."""


def train_command(declare: Callable[..., Callable[..., Any]]) -> Callable[..., None]:
    """Makes a command of a function whose parameters are a model's own options, and which returns `train_<model>`.

    An own option replaces the shared one of that name, to give it another help or default.
    """
    shared, own = (dict(inspect.signature(function).parameters) for function in (_shared, declare))

    def command(size: str | None, device: str | None, quiet: bool, **options: Any) -> None:
        if size is not None:
            options["height"], options["width"] = parse_size(size)
        logger = logging.getLogger("colofast.cli")
        if os.environ.get("RANK", "0") != "0":  # under a launcher, the first process speaks for all
            logging.getLogger("colofast").setLevel(logging.WARNING)
        state = declare()(**options, device=parse_device(device), progress=not quiet)
        logger.info("Saved %s at step %d; last loss %.4f", options["output"], state.step, state.log[-1]["loss"])

    parameters = {name: shared[name] for name in ("data", "output")} | own | shared | own  # own ones come first
    command.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    command.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
    command.__name__, command.__doc__ = declare.__name__, declare.__doc__
    return command

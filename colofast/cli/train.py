"""`colofast train MODEL`: a command for each spec."""

import logging
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from colofast.cli.options import Command, Device, Quiet, output, parse_device, with_options
from colofast.options import Recipe, options_of
from colofast.specs import ModelSpec

logger = logging.getLogger(__name__)

_CONFIGS = Path(__file__).parents[1] / "training" / "configs"  # importing that package would import torch


def train_command(spec: ModelSpec) -> Command:
    papers = sorted((path.stem for path in _CONFIGS.glob(f"{spec.command}*.toml")), key=len)
    config_help = "A TOML file of options" + (f", or a paper's: {', '.join(papers)}." if papers else ".")

    def train(
        data: Annotated[Path, typer.Argument(help="Class folders of videos or frame folders, or a dataset.")],
        run: Annotated[Path, output("The run's folder.")],
        config: Annotated[str | None, typer.Option(help=config_help)] = None,
        cache: Annotated[
            Path | None, typer.Option(help="For encoded clips. [default: ~/.cache/colofast/latents]")
        ] = None,
        device: Device = None,
        resume: Annotated[bool, typer.Option("--resume", help="Continue from the last whole checkpoint.")] = False,
        overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in the output folder.")] = False,
        quiet: Quiet = False,
        **options: Any,
    ) -> None:
        if os.environ.get("RANK", "0") != "0":  # under a launcher, the first process speaks for all
            logging.getLogger("colofast").setLevel(logging.WARNING)
        options |= {"config": config, "cache": cache, "resume": resume, "overwrite": overwrite, "progress": not quiet}
        state = spec.get("train")(data, run, device=parse_device(device), **options)
        logger.info("Saved %s at step %d; last loss %.4f", run, state.step, state.log[-1]["loss"])

    shared = options_of(Recipe).keys() - {"preset", "init"}  # the model's own come first
    return with_options(train, sorted(options_of(spec.options).values(), key=lambda each: each.name in shared))

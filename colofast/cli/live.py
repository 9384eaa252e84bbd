"""`colofast live`."""

import secrets
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from colofast.cli.options import (
    ColoDiffSampler,
    Device,
    Fp8,
    Labels,
    Precision,
    parse_device,
    parse_labels,
    parse_precision,
    parse_size,
)
from colofast.cli.terminal import say
from colofast.live.address import DEFAULT_HOST, DEFAULT_PORT, Address
from colofast.live.settings import LIMITS, Settings


def live(
    model: Annotated[
        str, typer.Option("--model", "-m", help="A ColoDiff: a run, a model folder, a Hub id or a built-in name.")
    ] = "demo",
    label: Labels = None,
    size: Annotated[str | None, typer.Option(help="WIDTHxHEIGHT. [default: as trained]")] = None,
    window_frames: Annotated[
        int | None, typer.Option(help="Frames denoised together, context included. [default: as trained]")
    ] = None,
    steps: Annotated[int, typer.Option(help="Denoising steps.")] = Settings.steps,
    sampler: Annotated[ColoDiffSampler, typer.Option(help="How each step is taken.")] = "dpm++",
    guidance: Annotated[
        float, typer.Option(help="Above 1, follows the label harder at twice the work.")
    ] = Settings.guidance,
    seed: Annotated[int | None, typer.Option(help="[default: a new one, shown on the page]")] = None,
    fps: Annotated[float | None, typer.Option(help="The most frames to play a second. [default: as trained]")] = None,
    host: Annotated[str, typer.Option(help="Where to listen. Beyond loopback, the address gets a token.")] = (
        DEFAULT_HOST
    ),
    port: Annotated[int, typer.Option(help="0 takes any free one.")] = DEFAULT_PORT,
    device: Device = None,
    precision: Annotated[Precision | None, typer.Option(help="[default: fp16 on a GPU, fp32 on a CPU]")] = None,
    fp8: Fp8 = False,
) -> None:
    """Watch and steer endless synthetic video in a browser."""
    height, width = (None, None) if size is None else parse_size(size)
    seed = secrets.randbelow(10**6) if seed is None else seed
    settings = Settings(seed=seed, steps=steps, guidance=guidance, fps=Settings.fps if fps is None else fps)
    address = Address.open(host, port)  # first, so that a busy port shows before the model has loaded
    with address.listener:
        from colofast.live.view import LiveView
        from colofast.pipelines import ColoDiffPipeline, load

        pipe = load(model, parse_device(device), parse_precision(precision), fp8=fp8)
        if not isinstance(pipe, ColoDiffPipeline):
            raise ValueError(f"{model} is not a ColoDiff, and only those stream; `colofast generate` makes its clips")
        settings = replace(settings, label=parse_labels(label or [], pipe.model.config.attributes))
        if fps is None:
            slowest, fastest = LIMITS["fps"]
            settings = replace(settings, fps=min(max(pipe.fps, slowest), fastest))

        name = Path(model).resolve().name
        view = LiveView(
            pipe, address, settings, name=name, height=height, width=width, window_frames=window_frames, sampler=sampler
        )
        with view:
            if address.token:
                say("warning: other machines can reach this port, and its traffic is not encrypted")
            say(f"Open {address.url} in a browser. Ctrl-C stops.")
            view.run()

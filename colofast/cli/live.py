"""`colofast live`."""

import secrets
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from colofast.cli import options as shared
from colofast.cli.terminal import say
from colofast.live.address import DEFAULT_HOST, DEFAULT_PORT, Address
from colofast.live.settings import LIMITS, Settings
from colofast.specs.colodiff import ColoDiffSampling


def live(
    model: shared.ModelName = "demo",
    label: shared.Labels = None,
    size: shared.Size = None,
    window_frames: Annotated[
        int | None, typer.Option(help="Frames denoised together, context included. [default: as trained]")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="[default: a new one, shown on the page]")] = None,
    fps: Annotated[float | None, typer.Option(help="The most frames to play a second. [default: as trained]")] = None,
    host: Annotated[str, typer.Option(help="Where to listen. Beyond loopback, the address gets a token.")] = (
        DEFAULT_HOST
    ),
    port: Annotated[int, typer.Option(help="0 takes any free one.")] = DEFAULT_PORT,
    device: shared.Device = None,
    precision: shared.RunPrecision = None,
    fp8: shared.Fp8 = False,
    **sampling: Any,
) -> None:
    """Watch and steer endless synthetic video in a browser."""
    height, width = (None, None) if size is None else shared.parse_size(size)
    seed = secrets.randbelow(10**6) if seed is None else seed
    sampler = sampling.pop("sampler", ColoDiffSampling.sampler)
    settings = Settings(seed=seed, fps=Settings.fps if fps is None else fps, **sampling)
    address = Address.open(host, port)  # first, so that a busy port shows before the model has loaded
    with address.listener:
        from colofast.live.view import LiveView

        pipe = shared.load_pipeline(model, device, precision, fp8)
        settings = replace(settings, label=shared.parse_labels(label or [], pipe.model.config.classes))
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

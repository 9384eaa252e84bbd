"""`colofast phantom`."""

from pathlib import Path
from typing import Annotated

import typer

from colofast.cli.options import Device, Quiet, parse_device, parse_size
from colofast.cli.terminal import say


def phantom(
    output: Annotated[Path, typer.Option("--output", "-o", help="A new folder for the dataset.")],
    clips: Annotated[int, typer.Option(min=1, help="They take the 18 combinations of attributes in turn.")] = 72,
    frames: Annotated[int, typer.Option(min=1, help="Frames in a clip.")] = 16,
    size: Annotated[str, typer.Option(help="WIDTHxHEIGHT.")] = "128x128",
    seed: Annotated[int, typer.Option(min=0, help="Two seeds share no colon.")] = 0,
    device: Device = None,
    quiet: Quiet = False,
) -> None:
    """Render a dataset of procedural colon clips, with labels, exact depth and polyp masks."""
    height, width = parse_size(size)
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise ValueError(f"{output} already exists; name a new or empty folder")

    from colofast.data.phantom import write_phantom
    from colofast.devices import default_device
    from colofast.outputs import check_writable
    from colofast.progress import progress_bar

    check_writable(output)
    where = parse_device(device) or default_device()
    with progress_bar("Rendering", clips, show=not quiet) as step:
        write_phantom(output, clips, frames=frames, height=height, width=width, seed=seed, device=where, on_clip=step)
    say(f"Wrote {clips} phantom clips to {output}")

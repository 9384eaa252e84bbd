"""`colofast prepare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from colofast.cli.options import AttributeNames, Clean, Crop, LabelTable, Layout, Patient, Quiet, Screen, parse_size
from colofast.cli.terminal import printable, say

if TYPE_CHECKING:
    from colofast.data.preparing import Summary


def prepare(
    context: typer.Context,
    videos: Annotated[Path, typer.Argument(help="Class folders, videos with a label table, or a public dataset.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The dataset's folder. Run again to continue in it.")],
    size: Annotated[str | None, typer.Option(help="WIDTHxHEIGHT. [default: 256x256, or a dataset's own]")] = None,
    frames: Annotated[int | None, typer.Option(help="Frames in a clip. [default: 16, or a dataset's own]")] = None,
    frame_interval: Annotated[int, typer.Option(help="Use every Nth frame of the source.")] = 1,
    fps: Annotated[float | None, typer.Option(help="Of folders of frames. [default: the videos', else 8]")] = None,
    crop: Crop = None,
    clean: Clean = None,
    screen: Screen = None,
    lossless: Annotated[bool, typer.Option("--lossless", help="Store PNG frames, not mp4 files.")] = False,
    val: Annotated[float | None, typer.Option(help="Share of groups to validate on. [default: 0.1]")] = None,
    test: Annotated[float | None, typer.Option(help="Share of groups to test on. [default: 0.2]")] = None,
    labels: LabelTable = None,
    layout: Layout = None,
    attributes: AttributeNames = None,
    patient: Patient = None,
    masks: Annotated[Path | None, typer.Option(help="A folder with a folder of masks for each video.")] = None,
    depth: Annotated[Path | None, typer.Option(help="A folder with a folder or .npy of depth for each video.")] = None,
    inverse_depth: Annotated[bool | None, typer.Option(help="In the depth, larger is nearer. [default: no]")] = None,
    workers: Annotated[int | None, typer.Option(help="Videos at once. [default: the cores, up to 16]")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace what other settings gave.")] = False,
    quiet: Quiet = False,
) -> None:
    """Cut recordings into clips, cropped to the endoscope's picture and split by patient."""
    options = {name: value for name, value in context.params.items() if value is not None}  # by the library's names
    if size is not None:
        options["height"], options["width"] = parse_size(options.pop("size"))
    if attributes is not None:
        options["attributes"] = attributes.split(",")

    from colofast.data import preparing

    _show(preparing.prepare(progress=not options.pop("quiet"), **options), output)


def _show(summary: "Summary", output: Path) -> None:
    from colofast.data.labels import SPLIT_NAMES
    from colofast.data.preparing.summary import LEFT_OUT_FILE, SHEET_FILE

    for name, cells in [("", SPLIT_NAMES), *summary.counts()]:
        print(*(f"{cell:>6}" for cell in cells), "", printable(name))
    say(
        f"Wrote {len(summary.clips)} clips from {summary.videos} videos to {output}"
        + (f"; {summary.reused} videos were done before" if summary.reused else "")
        + (f"; skipped {summary.blank_frames} blank frames" if summary.blank_frames else "")
    )
    if summary.left_out:
        say(f"Left out {len(summary.left_out)} videos, rows or runs of frames; {output / LEFT_OUT_FILE} lists them all")
    say(f"Look at {output / SHEET_FILE}: its first clips are the most unusual")

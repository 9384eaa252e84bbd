"""`colofast prepare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from colofast.cli.options import Quiet
from colofast.cli.terminal import printable, say
from colofast.extras import require

if TYPE_CHECKING:
    from colofast.data.preparing import Summary


def prepare(
    videos: Annotated[Path, typer.Argument(help="Class folders, videos with a label table, or a public dataset.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The dataset's folder. Run again to continue in it.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace what other settings gave.")] = False,
    quiet: Quiet = False,
    **options: Any,
) -> None:
    """Cut recordings into clips, cropped to the endoscope's picture and split by patient."""
    from colofast.data import preparing

    require("data")
    _show(preparing.prepare(videos, output, overwrite=overwrite, progress=not quiet, **options), output)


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

"""`colofast evaluate`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from colofast.cli.options import Device, Overwrite, Quiet, parse_device
from colofast.cli.terminal import say
from colofast.extras import require

if TYPE_CHECKING:
    from colofast.evaluation import Evaluation

FLAGGED = 3  # the exit status; 1 is for bad input, and 2 for bad usage


def evaluate(
    real: Annotated[Path, typer.Argument(help="The clips that the generator was trained on, with the held-out ones.")],
    synthetic: Annotated[Path, typer.Argument(help="A generated dataset, or class folders of generated clips.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A folder for report.html and report.json.")],
    device: Device = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    **options: Any,
) -> None:
    """Score synthetic clips, check them for copies of real ones, and test whether they help.

    The real clips are read as the generator's run read them. The exit status is 3 if a clip is flagged as a copy.
    """
    from colofast import evaluation

    require("evaluate" if options.get("frame_network", "inception") == "inception" else "data")
    found = evaluation.evaluate(
        real, synthetic, output, overwrite=overwrite, device=parse_device(device), progress=not quiet, **options
    )
    for line in _summary(found):
        say(line)
    say(f"Wrote {output / 'report.html'} and {output / 'report.json'}")
    if found.copies and found.copies.flagged:
        raise typer.Exit(FLAGGED)


def _summary(found: "Evaluation") -> Iterator[str]:
    from colofast.data.labels import name_some

    yield from (f"note: {note}" for note in found.notes)
    for score in found.scores:
        if score.attribute is None:
            matched = None if score.at_half_size == score.value else score.at_half_size
            named = {"": score.value, "at half size ": matched, "real halves ": score.real_halves}
            figures = ", ".join(f"{name}{value:.4g}" for name, value in named.items() if value is not None)
            yield f"{score.name}: " + " ".join([f"{figures}."] * bool(figures) + score.notes)
    for row in (row for experiment in found.experiments for row in experiment.comparisons):
        if row.metric in ("F1", "Dice"):
            yield (
                f"{row.task}, {row.metric}: {row.real.mean:.3f} on real clips, {row.with_synthetic.mean:.3f} with "
                f"synthetic ({row.gain.mean:+.3f} ± {row.gain.std:.3f})"
            )
    if found.copies and (flagged := [f"{match.video} ({match.nearest})" for match in found.copies.flagged]):
        yield f"warning: {len(flagged)} of {len(found.copies.matches)} clips may copy real video: {name_some(flagged)}"
    elif found.copies:
        count = len(found.copies.matches)
        yield f"Copy check: none of {count} clips is flagged. That does not prove that they are private."

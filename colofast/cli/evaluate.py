"""`colofast evaluate`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from colofast.cli.options import (
    AttributeNames,
    Clean,
    Crop,
    Device,
    LabelTable,
    Layout,
    Overwrite,
    Patient,
    Quiet,
    Screen,
    parse_device,
    parse_size,
)
from colofast.cli.terminal import say

if TYPE_CHECKING:
    from colofast.evaluation import Evaluation

FLAGGED = 3  # the exit status; 1 is for bad input, and 2 for bad usage


def evaluate(
    context: typer.Context,
    real: Annotated[Path, typer.Argument(help="The clips that the generator was trained on, with the held-out ones.")],
    synthetic: Annotated[Path, typer.Argument(help="A generated dataset, or class folders of generated clips.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A folder for report.html and report.json.")],
    holdout: Annotated[
        float | None, typer.Option(help="Share of groups that train held out. [default: as recorded]")
    ] = None,
    size: Annotated[str | None, typer.Option(help="WIDTHxHEIGHT to score at. [default: the synthetic clips']")] = None,
    frames: Annotated[int | None, typer.Option(help="Frames of each clip to score. [default: up to 16]")] = None,
    frame_interval: Annotated[int | None, typer.Option(help="Use every Nth real frame. [default: as recorded]")] = None,
    labels: LabelTable = None,
    layout: Layout = None,
    attributes: AttributeNames = None,
    patient: Patient = None,
    crop: Crop = None,
    clean: Clean = None,
    screen: Screen = None,
    frame_network: Annotated[
        str,
        typer.Option(help="inception (FID, IS and LPIPS), small (trained here), a transformers model, or none."),
    ] = "inception",
    i3d: Annotated[
        Path | None, typer.Option(help="StyleGAN-V's i3d_torchscript.pt, for FVD. TorchScript can run code.")
    ] = None,
    videomae: Annotated[Path | None, typer.Option(help="vit_g_hybrid_pt_1200e_ssv2_ft.pth, for CD-FVD.")] = None,
    video_network: Annotated[str, typer.Option(help="Another: small (trained here) or a transformers model.")] = "none",
    copy_check: Annotated[bool, typer.Option(help="Look for real frames in the synthetic clips.")] = True,
    show_real: Annotated[bool, typer.Option("--show-real", help="Put real video and names in the report.")] = False,
    downstream: Annotated[
        bool, typer.Option("--downstream", help="Train a classifier and a segmenter with and without synthetic clips.")
    ] = False,
    trust_holdout: Annotated[
        bool, typer.Option("--trust-holdout", help="Vouch that a generator with no record never saw held-out patients.")
    ] = False,
    preset: Annotated[Literal["tiny", "base"], typer.Option(help="The size of the downstream networks.")] = "base",
    seeds: Annotated[int, typer.Option(help="How often each downstream network is trained.")] = 3,
    steps: Annotated[
        int | None, typer.Option(help="For each network trained here. [default: 3000 for base, else 300]")
    ] = None,
    seed: Annotated[int, typer.Option(help="Seeds the halves, the pairs and the networks trained here.")] = 0,
    device: Device = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
) -> None:
    """Score synthetic clips, check them for copies of real ones, and test whether they help.

    The real clips are read as the generator's run read them. The exit status is 3 if a clip is flagged as a copy.
    """
    options = {name: value for name, value in context.params.items() if value is not None}  # by the library's names
    options |= {"device": parse_device(device), "progress": not options.pop("quiet")}
    if size is not None:
        options["height"], options["width"] = parse_size(options.pop("size"))
    if attributes is not None:
        options["attributes"] = attributes.split(",")

    from colofast import evaluation

    found = evaluation.evaluate(**options)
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
        yield f"Copy check: none of {len(found.copies.matches)} clips is flagged. No flag is no proof of privacy."

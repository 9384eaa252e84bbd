"""`colofast evaluate` as a function."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from colofast.data import hold_out, open_dataset
from colofast.data.labels import name_some
from colofast.evaluation import networks
from colofast.evaluation.clips import PAPERS_FRAMES
from colofast.evaluation.copies import CopyCheck, check_copies
from colofast.evaluation.downstream import Downstream, Experiment, check_unseen
from colofast.evaluation.matching import matching_clips
from colofast.evaluation.report import check_output, write_report
from colofast.evaluation.results import Evaluation
from colofast.evaluation.scores import score_clips
from colofast.evaluation.settings import Settings
from colofast.evaluation.small_networks import small_network


def evaluate(
    real: str | Path,
    synthetic: str | Path,
    output: str | Path | None = None,
    *,
    overwrite: bool = False,
    device: str | torch.device | None = None,
    progress: bool = True,
    **options: Any,
) -> Evaluation:
    """Judges the clips under `synthetic` by those under `real`, and writes report.html and report.json in `output`.

    `options` are the fields of `Settings`. What can be refused is refused before any network is trained or run.
    """
    settings, notes = Settings(**options), list[str]()
    if output is not None:
        check_output(output, overwrite)
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    real_set = open_dataset(real, labels=settings.labels, layout=settings.layout, attributes=settings.attributes)
    synthetic_set = open_dataset(synthetic)
    if "generator" in real_set.description and "generator" not in synthetic_set.description:
        raise ValueError(f"{real} was generated and {synthetic} was not; give the real clips first")
    training_rows, held_out = hold_out(real_set.clips, settings.holdout)
    # Validation clips may have chosen the generator's checkpoint, so a table's test clips are preferred.
    test_rows = [row for row in real_set.clips if row.split == "test" and settings.holdout is None] or held_out
    if settings.downstream and not check_unseen(synthetic_set, training_rows, test_rows, trust=settings.trust_holdout):
        notes.append("That the generator never saw the held-out patients was asserted by the user, and not checked.")
    backbones = list(_pretrained_networks(settings, device))

    real_clips, synthetic_clips = matching_clips(real_set, synthetic_set, settings, notes, progress)
    if (settings.i3d or settings.videomae) and real_clips.frames < PAPERS_FRAMES:
        raise ValueError(f"FVD and CD-FVD take clips of {PAPERS_FRAMES} frames, and these have {real_clips.frames}")
    training, test = (real_clips.among(rows) for rows in (training_rows, test_rows))
    downstream = Downstream(training, synthetic_clips, test, settings, device, progress)
    if settings.downstream:
        downstream.check()

    for per_frame, name in ((True, settings.frame_network), (False, settings.video_network)):
        if name == "small":
            backbones.append(small_network(real_clips, settings, device, per_frame=per_frame, progress=progress))
    copies = None
    if settings.copy_check:
        copies = check_copies(
            real_set, synthetic_set, training_rows, real_clips.framing, device=device, progress=progress
        )
        notes += _copy_notes(copies)
    scores = score_clips(real_clips, synthetic_clips, backbones, seed=settings.seed, progress=progress)
    del backbones
    experiments = _run_downstream(downstream, copies, notes) if settings.downstream else []

    evaluation = Evaluation(real_clips, synthetic_clips, settings, scores, copies, experiments, notes)
    if output is not None:
        write_report(evaluation, output, overwrite=overwrite)
    return evaluation


def _pretrained_networks(settings: Settings, device: torch.device) -> Iterator[networks.Network]:
    if settings.frame_network == "inception":
        yield networks.inception(device)
    elif settings.frame_network not in ("small", "none"):
        yield networks.from_transformers(settings.frame_network, device, per_frame=True)
    if settings.i3d:
        yield networks.i3d(settings.i3d, device)
    if settings.videomae:
        yield networks.videomae(settings.videomae, device)
    if settings.video_network not in ("small", "none"):
        yield networks.from_transformers(settings.video_network, device, per_frame=False)


def _copy_notes(copies: CopyCheck) -> Iterator[str]:
    if copies.unchecked:
        yield f"These clips cannot be read to their end, so a copy could be missed: {name_some(copies.unchecked)}."
    if not copies.controls:
        yield "The real clips are all of one group, so the copy check has no controls and flags only near duplicates."
    if pairs := [f"{match.video} and {match.nearest}" for match in copies.duplicates]:
        yield (
            f"These real clips share a picture but are in different groups: {name_some(pairs)}. If they are one "
            "patient's, give them one group, or held-out results will look too good."
        )


def _run_downstream(downstream: Downstream, copies: CopyCheck | None, notes: list[str]) -> list[Experiment]:
    tested = {row.video for row in downstream.test.rows}
    if leaks := dict.fromkeys(match.video for match in (copies.flagged if copies else ()) if match.nearest in tested):
        notes.append(f"Left out of the downstream tests, as possible copies of test clips: {name_some([*leaks])}.")
        downstream = replace(downstream, synthetic=downstream.synthetic.where(lambda row: row.video not in leaks))
    classification, segmentation = downstream.classification(), downstream.segmentation()
    if not classification:
        notes.append("No classification test: no attribute has two real classes, synthetic clips and held-out labels.")
    if not segmentation:
        notes.append("No segmentation test: it needs masks for training clips, and held-out masks that are not empty.")
    return [experiment for experiment in (classification, segmentation) if experiment]

"""`colofast evaluate` as a function."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from colofast.copying import CopyCheck, check_copies
from colofast.data import Clip, Dataset, hold_out, open_dataset
from colofast.data.columns import NO_PATIENT
from colofast.data.dataset import is_clean_folder, open_listed
from colofast.data.listing import Reading, list_recordings
from colofast.data.provenance import Seen, groups_seen_by_generator, recorded_reading
from colofast.devices import default_device
from colofast.evaluation import networks
from colofast.evaluation.clips import PAPERS_FRAMES
from colofast.evaluation.downstream import Downstream, Experiment, check_unseen
from colofast.evaluation.matching import matching_clips
from colofast.evaluation.naming import Note
from colofast.evaluation.report import check_output, write_report
from colofast.evaluation.results import Evaluation
from colofast.evaluation.scores import score_clips
from colofast.evaluation.small_networks import small_network
from colofast.options.evaluation import EvaluationOptions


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
    """Scores synthetic clips, checks them for copies of real ones, and optionally tests whether they help.

    What can be refused is refused before any network is trained or run.

    Args:
        real: The clips that the generator was trained on, with the held-out ones.
        synthetic: A generated dataset, or class folders of generated clips.
        output: A folder for report.html and report.json. With None, nothing is written.
        overwrite: Whether a report that is there may be replaced.
        device: By default a GPU where there is one.
        progress: Whether to show progress bars.
        **options: Those of `colofast evaluate`, with underscores, and `height` and `width` for `--size`. They override
            the ones that the generator's run read its data with.

    Example:
        ```python
        found = evaluate("REAL", "SYNTHETIC", "REPORT", frame_network="facebook/dinov2-small")
        print(found.scores, found.copies.flagged)
        ```
    """
    settings, notes = EvaluationOptions(**options), list[str]()
    if output is not None:
        check_output(output, overwrite)
    device = torch.device(device or default_device())
    synthetic_set = open_listed(synthetic, Reading(patient=NO_PATIENT), list_recordings)
    settings = EvaluationOptions(**_recorded_options(real, synthetic_set, options) | options)
    real_set = open_dataset(real, **settings.for_opening(), stills=settings.stills)
    if "generator" in real_set.description and "generator" not in synthetic_set.description:
        raise ValueError(f"{real} was generated and {synthetic} was not; give the real clips first")
    seen = groups_seen_by_generator(synthetic_set.root, real_set)
    try:
        training_rows, test_rows = _split(real_set, settings.holdout, seen if "holdout" not in options else None)
    except ValueError:
        if settings.downstream or "holdout" in options:  # only those tests need patients to be apart
            raise
        training_rows, test_rows = [row for row in real_set.clips if row.split == "train"], []
    if settings.downstream and not check_unseen(synthetic_set, seen, test_rows, trust=settings.trust_holdout):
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
        copies = check_copies(real_set, synthetic_set, training_rows, real_clips.framing, progress=progress)
        notes += _copy_notes(copies)
    scores = score_clips(real_clips, synthetic_clips, backbones, seed=settings.seed, progress=progress)
    del backbones
    experiments = _run_downstream(downstream, copies, notes) if settings.downstream else []
    if not (scores or settings.copy_check or settings.downstream):
        notes.append("Nothing was measured: name a --frame-network, or add --copy-check or --downstream.")

    evaluation = Evaluation(real_clips, synthetic_clips, settings, scores, copies, experiments, notes)
    if output is not None:
        write_report(evaluation, output, overwrite=overwrite)
    return evaluation


def _recorded_options(real: str | Path, synthetic: Dataset, given: Mapping[str, Any]) -> dict[str, Any]:
    recorded = recorded_reading(synthetic)
    if recorded.pop("prepared", None) != is_clean_folder(Path(real)):  # the run saw these recordings in another form
        return {}
    if missing := [name for name in recorded.pop("needs", ()) if not (recorded.get(name) or given.get(name))]:
        raise ValueError(
            f"the generator was trained with --{missing[0]}, which a shared dataset does not hold; give it"
        )
    return {name: value for name, value in recorded.items() if name in EvaluationOptions.__dataclass_fields__}


def _split(real: Dataset, holdout: float | None, seen: Seen | None) -> tuple[list[Clip], list[Clip]]:
    """Training and test clips. With no split of their own, the test clips are those that the generator never saw."""
    training, held_out = hold_out(real.clips, holdout)
    # Validation clips may have chosen the generator's checkpoint, so a table's test clips are preferred.
    if test := [row for row in real.clips if row.split == "test"]:
        return [row for row in training if row.split != "test"], test
    saw = set(seen.groups) if seen and seen.complete and all(row.split == "train" for row in real.clips) else set()
    groups = len({row.group for row in real.clips})
    if (not held_out or saw & {row.group for row in held_out}) and groups / 2 <= len(saw) < groups:
        return [row for row in real.clips if row.group in saw], [row for row in real.clips if row.group not in saw]
    return training, held_out


def _pretrained_networks(settings: EvaluationOptions, device: torch.device) -> Iterator[networks.Network]:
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
        yield Note("These clips cannot be read to their end, so a copy could be missed: {}.", copies.unchecked)
    if not copies.controls:
        yield "The real clips are all of one group, so the copy check has no controls and flags only near duplicates."
    if pairs := [f"{match.video} and {match.nearest}" for match in copies.duplicates]:
        yield Note(
            "These real clips share a picture but are in different groups: {}. If they are one patient's, give them "
            "one group. The downstream tests leave out those that are test clips.",
            pairs,
        )


def _run_downstream(downstream: Downstream, copies: CopyCheck | None, notes: list[str]) -> list[Experiment]:
    tested = {row.video for row in downstream.test.rows}
    pairs = [{match.video, match.nearest} for match in (copies.duplicates if copies else ())]
    if shared := tested & {video for pair in pairs if not pair <= tested for video in pair}:
        downstream = replace(downstream, test=downstream.test.where(lambda row: row.video not in shared))
        downstream.check()
    if leaks := dict.fromkeys(match.video for match in (copies.flagged if copies else ()) if match.nearest in tested):
        notes.append(Note("Left out of the downstream tests, as possible copies of test clips: {}.", [*leaks]))
        downstream = replace(downstream, synthetic=downstream.synthetic.where(lambda row: row.video not in leaks))
    classification, segmentation = downstream.classification(), downstream.segmentation()
    if not classification:
        notes.append("No classification test: no attribute has two real classes, synthetic clips and held-out labels.")
    if not segmentation:
        notes.append("No segmentation test: it needs masks for training clips, and held-out masks that are not empty.")
    return [experiment for experiment in (classification, segmentation) if experiment]

"""Plans a dataset, shares its batches among the processes, and writes it."""

import hashlib
import json
import logging
import secrets
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from colofast.data import Clip, Dataset, hold_out, weights_digest
from colofast.data.labels import name_some
from colofast.data.provenance import Learnt, generator_record, keep_private_note, learnt_from
from colofast.data.writing import check_fps
from colofast.options import DatasetOptions, options_of
from colofast.outputs import check_apart, holding_output
from colofast.pipelines import Pipeline
from colofast.progress import progress_bar
from colofast.sampling.second_order import SECOND_ORDER
from colofast.store import Lineage, public_name, trace_lineage
from colofast.synthesis.copies import CopyGuard
from colofast.synthesis.folder import SyntheticFolder
from colofast.synthesis.makers import Maker, label_attributes, maker_for
from colofast.synthesis.plan import MAX_REPLACEMENTS, Catalogue, Plan, plan_from_attributes, plan_from_clips
from colofast.training.processes import as_in_main_process, in_main_process, join_processes

logger = logging.getLogger(__name__)

_WRITING_THREADS = 4


@holding_output
def generate_dataset(
    pipe: Pipeline,
    output: str | Path,
    *,
    model: str | Path | None = None,
    per_class: int | None = None,
    balance: bool = False,
    source: Dataset | None = None,
    by: Sequence[str] = (),
    label: Mapping[str, str] | None = None,
    seed: int | None = None,
    sampler: str | None = None,
    batch_size: int = DatasetOptions.batch_size,
    lossless: bool = False,
    fps: float | None = None,
    copy_check: bool = True,
    overwrite: bool = False,
    progress: bool = True,
    **sampling: Any,
) -> Plan:
    """Writes a labelled dataset, or finishes the one that the same call began there.

    Args:
        pipe: Any pipeline.
        output: The dataset's folder.
        model: What `pipe` was loaded from, which tells whose video it was trained on.
        per_class: Clips of each class.
        balance: In place of `per_class`, bring each class of `source` level with its largest.
        source: Real clips that give the classes, and DepthPilot its depth.
        by: The attributes whose values are the classes; by default all.
        label: Values that every clip has, by attribute.
        seed: By default a new one, or that of the dataset that was begun. So is `sampler`, or else the model's.
        batch_size: Clips that a process makes at once.
        lossless: Whether to store PNG frames, not mp4 files.
        fps: By default the model's.
        copy_check: Whether to replace clips that copy `source` or the model's training data.
        overwrite: Whether to replace a dataset that other settings gave.
        progress: Whether to show a progress bar.
        **sampling: Arguments for the pipeline, such as `num_inference_steps`.
    """
    folder = SyntheticFolder(output, overwrite)
    processes, _ = join_processes(pipe.device.type)
    fps = pipe.fps if fps is None else fps
    check_fps(fps)
    options_of(DatasetOptions)["batch_size"].check(batch_size)
    if balance == (per_class is not None) or (balance and source is None):
        raise ValueError("give either a number of clips for each class (--per-class), or a dataset to --balance")
    if source and folder.path.resolve().is_relative_to(source.root.resolve()):
        raise ValueError(
            f"{output} lies inside {source.root}, where its clips would pass for real; name another folder"
        )

    if source:
        check_apart(output, [source.root, *map(source.path, source.clips)])

    lineage, attributes = trace_lineage(model), label_attributes(pipe, source)
    if (sampler := _choose_sampler(pipe, folder, sampler)) is not None:
        sampling["sampler"] = sampler
    maker = maker_for(pipe, source, **sampling)
    if source is None:
        plan = plan_from_attributes(attributes, per_class or 0, by, label or {})
    else:
        plan = plan_from_clips(
            _training_clips(source, lineage), attributes, per_class, by, label or {}, maker.is_usable
        )
    used = {name: attributes[name] for template in plan.templates() for name in template.labels}
    lineage.check_shareable(used, "name the other classes with --by")
    if seed is None:
        seed = as_in_main_process(folder.earlier.get("seed", secrets.randbelow(2**31)))
    job = {"seed": seed, **_recorded(sampling), "fps": fps, "lossless": lossless, **_digests(pipe, maker, plan, source)}
    if folder.earlier:
        _upgrade(folder.earlier, job, plan, sampling.get("depth_model"))
    folder.check_same(job)

    name = public_name(model, pipe.spec.name) if model else pipe.spec.name
    sources = source.clips if source and pipe.spec.follows_depth else ()
    catalogue = Catalogue(plan, name, seed, "" if lossless else ".mp4", sources, sampler)
    catalogue.attempts = dict(folder.attempts)
    if processes.is_main_process:
        logger.info("%s", name_some([f"{share.name} ({share.count})" for share in plan.shares], limit=20))

    def make(batch: Sequence[int]) -> np.ndarray:
        generators = [torch.Generator().manual_seed(catalogue.seed(index)) for index in batch]
        return maker([plan[index] for index in batch], generators)

    def make_all(waiting: list[Any], title: str, total: int, after_the_first: Callable[[], None]) -> None:
        own, count = waiting[processes.process_index :: processes.num_processes], processes.num_processes
        made = _after_the_first(map(make, own), after_the_first)
        done = total - sum(map(len, waiting))
        with progress_bar(title, total, done=done, show=progress and processes.is_main_process) as advance:
            for turn in _write(folder, catalogue, fps, zip(made, own, strict=True)):
                advance("", items=sum(map(len, waiting[turn * count : (turn + 1) * count])))
        processes.wait_for_everyone()

    # A batch that lacks any clip is made whole again, so that a resumed run rounds as an unbroken one does.
    batches = _batches(range(len(plan)), batch_size)
    waiting = [each for each in batches if not all(folder.has(catalogue.video(i)) for i in filter(catalogue.has, each))]
    make_all(as_in_main_process(waiting), "Generating", len(plan), partial(in_main_process, partial(folder.begin, job)))
    if as_in_main_process(folder.is_finished):  # its tables may have been edited since
        return plan

    with closing(
        CopyGuard(lineage, source, enabled=copy_check and processes.is_main_process, progress=progress)
    ) as guard:
        unchecked = list(catalogue.indices())
        while flagged := as_in_main_process(guard.flagged(folder.path, {catalogue.video(i): i for i in unchecked})):
            catalogue.attempts |= {index: catalogue.attempts.get(index, 0) + 1 for index in flagged}
            in_main_process(partial(folder.discard, map(catalogue.video, flagged), job, catalogue.attempts))
            unchecked = list(filter(catalogue.has, flagged))
            make_all(_batches(unchecked, batch_size), "Replacing copies", len(unchecked), lambda: None)
    if not any(map(catalogue.has, range(len(plan)))):
        raise ValueError(
            f"every clip was flagged as a copy of real video, {MAX_REPLACEMENTS + 1} times, so {output} holds none; "
            "train on more patients. To look at them, add --overwrite --no-copy-check, and share none"
        )
    learnt = lineage.learnt
    if source and sources:
        learnt |= learnt_from(source, [template.source for template in plan.templates() if template.source])
    in_main_process(partial(_finish, folder, catalogue, job, learnt, lineage.reading, guard.has_run))
    return plan


def _recorded(sampling: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in sampling.items() if value is not None}
    return given | (
        {"depth_model": public_name(given["depth_model"], "a local model")} if "depth_model" in given else {}
    )


def _digests(pipe: Pipeline, maker: Maker, plan: Plan, source: Dataset | None) -> dict[str, Any]:
    """What else the clips depend on."""
    numbers = {clip.name: number for number, clip in enumerate(source.clips if source else ())}
    parts = pipe.frozen_parts() | maker.frozen_parts()
    return {
        "fp8": pipe.fp8,
        "weights and precision": weights_digest(pipe.model),
        "classes and counts": plan.digest(lambda clip: numbers[clip.name]),
        "frozen parts": {name: weights_digest(part) for name, part in parts.items()},
    }


def _batches(indices: Sequence[int], size: int) -> list[Sequence[int]]:
    return [indices[first : first + size] for first in range(0, len(indices), size)]


def _upgrade(earlier: dict[str, Any], job: Mapping[str, Any], plan: Plan, depth_model: str | None) -> None:
    """Version 1 has no digests of the frozen parts, and has names where version 2 has none."""
    earlier.setdefault("frozen parts", job["frozen parts"])
    if earlier.get("classes and counts") == plan.digest(lambda clip: (clip.video, clip.group)):
        earlier["classes and counts"] = job["classes and counts"]
    if depth_model and earlier.get("depth_model") == Path(depth_model).resolve().name:
        earlier["depth_model"] = job["depth_model"]


def _choose_sampler(pipe: Pipeline, folder: SyntheticFolder, asked: str | None) -> str | None:
    """`asked`, or else the one that the folder was begun with, or else the pipeline's default, if it has any."""
    if not pipe.spec.samplers:
        if asked is not None:
            raise ValueError(f"{pipe.spec.name} has no samplers, so {asked!r} does not apply; leave it out")
        return None
    if folder.earlier:  # a record that names no sampler stands for the model's first-order one
        folder.earlier.setdefault("sampler", next(name for name in pipe.spec.samplers if name != SECOND_ORDER))
    return asked or folder.earlier.get("sampler", options_of(pipe.spec.sampling)["sampler"].default)


def _training_clips(source: Dataset, lineage: Lineage) -> list[Clip]:
    training = [clip for clip in hold_out(source.clips)[0] if clip.group not in lineage.held_out_groups]
    if not training:
        raise ValueError(f"the model's run held out every training clip of {source.root}; give another dataset")
    return training


def _after_the_first(batches: Iterator[np.ndarray], then: Callable[[], None]) -> Iterator[np.ndarray]:
    """Only sampling finds a bad size or too little memory, and those must leave the folder as it was."""
    first = next(batches, None)
    then()
    if first is not None:
        yield first
        yield from batches


def _write(
    folder: SyntheticFolder, catalogue: Catalogue, fps: float, batches: Iterator[tuple[np.ndarray, Sequence[int]]]
) -> Iterator[int]:
    """Encodes each batch while the next is generated, and yields its number once it has been handed over."""

    def write(index: int, frames: np.ndarray) -> None:
        if catalogue.has(index) and not folder.has(video := catalogue.video(index)):
            folder.write_clip(video, frames, fps, catalogue.details(index))

    with ThreadPoolExecutor(_WRITING_THREADS) as pool:
        writing: Iterator[None] = iter(())
        for number, (clips, batch) in enumerate(batches):
            list(writing)
            writing = pool.map(write, batch, clips)
            yield number
        list(writing)


def _finish(
    folder: SyntheticFolder,
    catalogue: Catalogue,
    job: Mapping[str, Any],
    learnt: Learnt,
    reading: Mapping[str, Any],
    was_checked: bool,
) -> None:
    rows = list(map(catalogue.row, catalogue.indices()))
    given_up = len(catalogue.plan) - len(rows)
    copies = {"replaced": len(catalogue.attempts) - given_up, "left_out": given_up}
    if was_checked:
        logger.info("Copy check: %d clips were flagged and replaced", copies["replaced"])
    if given_up:
        warnings.warn(f"{given_up} clips are left out: each of their replacements was flagged as a copy", stacklevel=2)
    digest = hashlib.sha256(json.dumps(job, sort_keys=True).encode()).hexdigest()
    record = generator_record(catalogue.model, digest, learnt, reading) | {
        "copy_check": copies if was_checked else None
    }
    keep_private_note(record, learnt, reading)
    folder.finish(rows, catalogue.manifest(), {"fps": job["fps"], "synthetic": True, "generator": record})

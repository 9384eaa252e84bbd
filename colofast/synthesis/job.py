"""Plans a dataset, shares its batches among the processes, and writes it."""

import logging
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from colofast.data import Clip, Dataset, hold_out, weights_digest
from colofast.data.labels import name_some
from colofast.data.provenance import generator_record
from colofast.data.writing import check_fps
from colofast.pipelines import Pipeline
from colofast.progress import progress_bar
from colofast.synthesis.catalogue import Catalogue
from colofast.synthesis.folder import SyntheticFolder
from colofast.synthesis.makers import label_attributes, maker_for, takes_depth
from colofast.synthesis.plan import Plan, plan_from_attributes, plan_from_clips
from colofast.training.lineage import Lineage, trace_lineage
from colofast.training.session import join_processes

logger = logging.getLogger(__name__)

MAX_BATCH_SIZE = 1024
_WRITING_THREADS = 4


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
    batch_size: int = 8,
    lossless: bool = False,
    fps: float | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **sampling: Any,
) -> Plan:
    """Writes a dataset at `output`, or finishes the one that the same call began there.

    It has `per_class` clips of each class, or as many as `balance` the training clips of `source`. `model` is what
    `pipe` was loaded from, which tells whose video it was trained on. `sampling` goes to the pipeline. Where `seed`
    or `sampler` is None, a dataset that was begun keeps its own.
    """
    folder = SyntheticFolder(output, overwrite)
    processes, _ = join_processes(pipe.device.type)
    fps = pipe.fps if fps is None else fps
    check_fps(fps)
    if not 1 <= batch_size <= MAX_BATCH_SIZE:
        raise ValueError(f"the batch size must be from 1 to {MAX_BATCH_SIZE}, not {batch_size}")
    if balance == (per_class is not None) or (balance and source is None):
        raise ValueError("give either a number of clips for each class (--per-class), or a dataset to --balance")
    if source and folder.path.resolve().is_relative_to(source.root.resolve()):
        raise ValueError(
            f"{output} lies inside {source.root}, where its clips would pass for real; name another folder"
        )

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
    if seed is None:
        seed = _as_in_main_process(folder.earlier.get("seed", secrets.randbelow(2**31)))
    settings = {name: value for name, value in sampling.items() if value is not None}
    if "depth_model" in settings:
        settings["depth_model"] = _public_name(settings["depth_model"])
    job = {"seed": seed, **settings, "fps": fps, "lossless": lossless, "fp8": getattr(pipe, "fp8", False)}
    job |= {"weights and precision": weights_digest(pipe.model), "classes and counts": plan.digest()}
    folder.check_same(job)

    name = _public_name(model) if model else type(pipe.model).__name__
    sources = source.clips if source and takes_depth(pipe) else ()
    catalogue = Catalogue(plan, name, seed, "" if lossless else ".mp4", sources, sampler)
    if processes.is_main_process:
        logger.info("%s", name_some([f"{share.name} ({share.count})" for share in plan.shares], limit=20))

    def make(batch: range) -> np.ndarray:
        generators = [torch.Generator().manual_seed(catalogue.seed(index)) for index in batch]
        return maker([plan[index] for index in batch], generators)

    # A batch that lacks any clip is made whole again, so that a resumed run rounds as an unbroken one does.
    batches = (range(first, min(first + batch_size, len(plan))) for first in range(0, len(plan), batch_size))
    waiting = _as_in_main_process([each for each in batches if not all(map(folder.has, map(catalogue.video, each)))])
    own = waiting[processes.process_index :: processes.num_processes]
    made = _after_the_first(map(make, own), partial(_in_main_process, partial(folder.begin, job)))
    done = len(plan) - sum(map(len, waiting))
    with progress_bar("Generating", len(plan), done=done, show=progress and processes.is_main_process) as advance:
        for turn in _write(folder, catalogue, fps, zip(made, own, strict=True)):
            round_of_batches = waiting[turn * processes.num_processes : (turn + 1) * processes.num_processes]
            advance("", items=sum(map(len, round_of_batches)))

    _in_main_process(partial(_finish, folder, catalogue, fps, lineage, bool(sources)))
    return plan


def _choose_sampler(pipe: Pipeline, folder: SyntheticFolder, asked: str | None) -> str | None:
    """`asked`, or else the one that the folder was begun with, or else the pipeline's default, if it has any."""
    if not pipe.SAMPLERS:
        if asked is not None:
            raise ValueError(f"{type(pipe).__name__} has no samplers, so {asked!r} does not apply; leave it out")
        return None
    if folder.earlier:  # a record that names no sampler stands for the model's first-order one
        folder.earlier.setdefault("sampler", "euler" if takes_depth(pipe) else "ddim")
    return folder.earlier.get("sampler", pipe.SAMPLERS[0]) if asked is None else asked


def _public_name(model: str | Path) -> str:
    """A Hub id or a built-in name as it is, and a path's last part: the rest can name people and places."""
    path = Path(model).expanduser()
    return path.resolve().name if path.exists() or path.is_absolute() else str(model)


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
    folder: SyntheticFolder, catalogue: Catalogue, fps: float, batches: Iterator[tuple[np.ndarray, range]]
) -> Iterator[int]:
    """Encodes each batch while the next is generated, and yields its number once it has been handed over."""

    def write(index: int, frames: np.ndarray) -> None:
        if not folder.has(video := catalogue.video(index)):
            folder.write_clip(video, frames, fps, catalogue.details(index))

    with ThreadPoolExecutor(_WRITING_THREADS) as pool:
        writing: Iterator[None] = iter(())
        for number, (clips, batch) in enumerate(batches):
            list(writing)
            writing = pool.map(write, batch, clips)
            yield number
        list(writing)


def _finish(folder: SyntheticFolder, catalogue: Catalogue, fps: float, lineage: Lineage, shows_sources: bool) -> None:
    if folder.is_finished:  # its tables may have been edited since
        return
    plan, groups = catalogue.plan, set(lineage.training_groups)
    if shows_sources:
        groups |= {template.source.group for template in plan.templates() if template.source}
    generator = generator_record(catalogue.model, groups or None, complete=lineage.complete)
    rows = [catalogue.row(index) for index in range(len(plan))]
    folder.finish(rows, catalogue.manifest(), {"fps": fps, "synthetic": True, "generator": generator})


def _as_in_main_process(value: Any) -> Any:
    return broadcast_object_list([value])[0]


def _in_main_process(action: Callable[[], object]) -> None:
    """Once all processes have come this far, and before any goes on."""
    processes = PartialState()
    processes.wait_for_everyone()
    if processes.is_main_process:
        action()
    processes.wait_for_everyone()

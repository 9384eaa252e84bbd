"""The folder that a training run writes.

    RUN/config.json, model.safetensors   the averaged weights of the newest checkpoint, or with patience of the best
    RUN/log.csv                          the losses
    RUN/tensorboard/                     the same, and sample clips
    RUN/checkpoints/step-00001000/       the same model files, state.json and state.safetensors
    RUN/kept/                            models that serve as another run's frozen part, however this one goes on

A checkpoint is written under another name and then renamed, so one that has such a name is whole.
"""

import csv
import hashlib
import logging
import os
import re
import shutil
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from colofast.data.reading import visible_entries
from colofast.files import read_versioned_json, staged, write_versioned_json
from colofast.outputs import check_writable
from colofast.store import STATE_FORMAT, state_file
from colofast.store.folders import CONFIG_FILE, WEIGHTS_FILE
from colofast.training.runs.divergence import best_steps

logger = logging.getLogger(__name__)

LOG_COLUMNS = ("step", "loss", "held_out_loss")
_CHECKPOINT_NAME = re.compile(r"step-\d+")
_CHECKPOINTS_KEPT = 2
_LEFT_BY_A_KILL = ("checkpoints/.partial-*/step-*", ".partial-*/checkpoints*", ".partial-*/model.safetensors")
KEPT_FOLDER = "kept"


def keep_model(source: str, check: Callable[[str], object]) -> str:
    """The name to record for `source`: for a run or one of its checkpoints, a lasting copy under `RUN/kept`.

    Resuming a run replaces its model and deletes its checkpoints. Anything else is recorded as it is.
    `check` raises for a model that will not do, before it is copied.
    """
    folder = Path(source).expanduser().resolve()
    run = folder.parents[1] if folder.parent.name == "checkpoints" else folder
    if not ((run / "checkpoints").is_dir() and (folder / WEIGHTS_FILE).is_file() and os.access(run, os.W_OK)):
        return source
    check(source)
    with (folder / WEIGHTS_FILE).open("rb") as weights:
        kept = run / KEPT_FOLDER / hashlib.file_digest(weights, "sha256").hexdigest()[:12]
    if not kept.exists():
        with staged(kept, overwrite=True) as temporary:
            temporary.mkdir()
            for name in CONFIG_FILE, WEIGHTS_FILE:
                shutil.copy(folder / name, temporary)
            # Its record of whose video it learnt from, which a run that is started afresh would lose too.
            if state := state_file(folder):
                shutil.copy(state, temporary)
    return str(kept)


@dataclass
class RunState:
    """How a run was set up, and how far it has come."""

    recipe: dict[str, Any]
    data: dict[str, Any]  # digests of what it trains on, and the groups on each side of the holdout
    step: int = 0
    samples: int = 0
    log: list[dict[str, float]] = field(default_factory=list)  # rows of LOG_COLUMNS
    best_step: int | None = None  # the checkpoint with the lowest held-out loss, in a run that stops early


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: RunState

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        fields = read_versioned_json(folder / "state.json", *STATE_FORMAT)
        fields.setdefault("best_step", None)  # version 1 has none
        try:
            for path in {folder / "state.safetensors", *folder.glob("*.safetensors")}:
                with safe_open(path, "pt"):  # checks the header against the file's length
                    pass
            return cls(folder, RunState(**{name: fields[name] for name in RunState.__dataclass_fields__}))
        except (OSError, SafetensorError, KeyError) as error:
            raise ValueError(f"the checkpoint {folder} is damaged: {error}") from error

    def tensors(self) -> dict[str, torch.Tensor]:
        return load_file(self.folder / "state.safetensors")


class RunFolder:
    """Checks at once that the run may write to `path`, but writes nothing before the first checkpoint."""

    def __init__(self, path: str | Path, *, resume: bool = False, overwrite: bool = False) -> None:
        self.path = Path(path)
        self._checkpoints, self.board = self.path / "checkpoints", self.path / "tensorboard"
        if resume and overwrite:
            raise ValueError("--resume continues a run and --overwrite replaces it; give one of the two")
        check_writable(self.path)
        self.resumed = self._newest_whole_checkpoint() if resume else None
        if overwrite:
            self._check_replaceable()
        elif not self.resumed:
            self._check_empty()
            if resume:
                logger.info("%s has no checkpoint yet, so the run starts from step 0", self.path)
        self._started = self.resumed is not None

    def checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"step-{step:08}"

    def save(self, state: RunState, tensors: Mapping[str, torch.Tensor], save_model: Callable[[Path], None]) -> None:
        """Adds a checkpoint. A run that is being overwritten keeps all of its own until this one is whole."""
        name = self.checkpoint(state.step).name
        self.path.mkdir(parents=True, exist_ok=True)
        with staged(self._checkpoints / name if self._started else self._checkpoints, overwrite=True) as temporary:
            folder = temporary if self._started else temporary / name
            folder.mkdir(parents=True)
            save_model(folder)
            save_file(dict(tensors), folder / "state.safetensors")
            write_versioned_json(folder / "state.json", *STATE_FORMAT, asdict(state))
            _flush_to_disk(folder)
        self._started = True
        self.publish(state, save_model)
        self._prune(state)

    def publish(self, state: RunState, save_model: Callable[[Path], None]) -> None:
        """Brings the model and the log at the top of the folder up to date."""
        if state.best_step is None:
            save_model(self.path)
        else:
            for path in self.checkpoint(state.best_step).iterdir():
                if path.stem != "state":
                    with staged(self.path / path.name, overwrite=True) as temporary:
                        shutil.copy(path, temporary)
        with staged(self.path / "log.csv", overwrite=True) as temporary, temporary.open("w", newline="") as file:
            writer = csv.DictWriter(file, LOG_COLUMNS)
            writer.writeheader()
            writer.writerows(state.log)

    def _checkpoint_folders(self) -> list[Path]:
        """Oldest first."""
        entries = visible_entries(self._checkpoints) if self._checkpoints.is_dir() else []
        return [path for path in entries if _CHECKPOINT_NAME.fullmatch(path.name)]

    def _newest_whole_checkpoint(self) -> Checkpoint | None:
        errors: list[ValueError] = []
        for folder in reversed(self._checkpoint_folders()):
            try:
                checkpoint = Checkpoint.open(folder)
            except ValueError as error:
                errors.append(error)
                continue
            if errors:
                warnings.warn(f"{errors[0]}; resuming from step {checkpoint.state.step}", stacklevel=2)
            return checkpoint
        if errors:
            raise errors[0]
        return None

    def _prune(self, state: RunState) -> None:
        """Deletes old checkpoints but the best, and the part of one that a killed run left."""
        folders = self._checkpoint_folders()
        older = folders[: folders.index(self.checkpoint(state.step)) + 1][:-_CHECKPOINTS_KEPT]
        best = next((folder for folder in map(self.checkpoint, best_steps(state.log)) if folder in folders), None)
        older = [folder for folder in older if folder not in (best, self.checkpoint(state.best_step or 0))]
        unfinished = {path.parent for pattern in _LEFT_BY_A_KILL for path in self.path.glob(pattern)}
        for folder in (*older, *unfinished):
            shutil.rmtree(folder)

    def _check_replaceable(self) -> None:
        if self._checkpoints.exists() and visible_entries(self._checkpoints) != self._checkpoint_folders():
            raise ValueError(f"{self._checkpoints} holds files that are not this run's checkpoints; move them")

    def _check_empty(self) -> None:
        if self._checkpoint_folders():
            raise ValueError(f"{self.path} already holds a run; add --resume to continue it, or --overwrite")
        # A run that was killed early leaves its events.
        if self.path.exists() and set(visible_entries(self.path)) - {self.board}:
            raise ValueError(f"{self.path} is not empty and holds no checkpoint; name a new folder, or add --overwrite")


def _flush_to_disk(folder: Path) -> None:
    """Without this, a power cut can leave a renamed checkpoint whose data never reached the disk."""
    for path in folder.iterdir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())

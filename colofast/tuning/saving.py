"""Writing results: to the user's cache, and from there to the table that ships."""

import json
import os
import re
import warnings
from pathlib import Path

import torch
from filelock import FileLock

from colofast.files import staged
from colofast.kernels import tables
from colofast.kernels.launch import Config, describe
from colofast.kernels.tables import Table

FAULTED = "faulted"  # a name in the cache, whose keys are the candidates that brought the device down
LOCK_SECONDS = 30


def is_rehearsal() -> bool:
    """The null GPU computes nothing, so what it measures means nothing."""
    return os.environ.get("COLOFAST_NULL_GPU") == "1"


def _write(path: Path, content: object) -> None:
    """With one line for each configuration."""
    text = json.dumps(content, indent=2, sort_keys=True)
    text = re.sub(r"\{\n[^{}]*\}", lambda config: json.dumps(json.loads(config[0])), text)
    with staged(path, overwrite=True) as scratch:
        scratch.write_text(text + "\n")


class Cache:
    """A device's results. Each is in use in this process at once, even if it cannot be saved."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.path = device, tables.cache_path(device)
        self.is_saving = not is_rehearsal()
        tables.config_table(device)  # warns of a damaged file, before that is replaced
        self._update({})  # so that a folder that cannot be written to is known before the budget is spent

    def keep(self, name: str, key: str, config: Config) -> None:
        tables.config_table(self.device).setdefault(name, {})[key] = config
        self._update({name: {key: config}})

    def _update(self, new: Table) -> None:
        if not self.is_saving:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix(".lock"), LOCK_SECONDS):  # another process may be adding its own
                try:
                    saved = tables.read_cache(self.path)
                except ValueError:
                    saved = {}
                _write(self.path, tables.cache_content(tables.merged(saved, new)))
        except OSError as error:
            self.is_saving = False
            warnings.warn(f"results are not saved ({error}); set XDG_CACHE_HOME to a writable folder", stacklevel=1)


def shipped_path(device: torch.device) -> Path:
    if device.type != "cuda":
        raise ValueError(f"tables ship for GPUs only, and the device is {device}; leave out --ship")
    if not (tables.CONFIG_FOLDER.parents[1] / "pyproject.toml").exists():
        raise ValueError("--ship writes to kernels/configs, so it needs a checkout of colofast; leave it out")
    return tables.CONFIG_FOLDER / f"{describe(device).architecture}.json"


def ship(device: torch.device) -> None:
    """Makes all that this device now uses the table of its architecture."""
    table = tables.config_table(device)
    _write(shipped_path(device), {name: entries for name, entries in table.items() if name != FAULTED})

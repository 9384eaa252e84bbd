"""What was measured to be fastest on a device: tile sizes, and routes between a kernel and a library call.

`colofast tune` does the measuring. A user's own results are cached for the card and the versions in use, and override
the table that ships for the architecture. A look-up only reads: measuring then would break graph capture.
"""

import functools
import json
import os
import platform
import re
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

from colofast.kernels.launch import Config, Gpu, describe

CONFIG_FOLDER = Path(__file__).resolve().parent / "configs"
CACHE_FORMAT = {"format": "colofast-tuning", "format_version": 1}
Table = dict[str, dict[str, Config]]  # kernel or route -> key -> what differs from the default
Settings = Mapping[tuple[str, str], Config]  # the same, by name and key


class Lookup(NamedTuple):
    name: str
    key: str
    default: Config
    entry: Config


_trial: tuple[Settings, list[Lookup]] | None = None  # for the process, since a backward pass has its own thread


@torch.compiler.assume_constant_result
def tuned(name: str, key: str, default: Config, device: torch.device) -> Config:
    """The configuration measured for `key`, or else `default`, which must fit any GPU (99 KB of shared memory).

    A key names a class of inputs, such as "half dim=64".
    """
    entry = config_table(device).get(name, {}).get(key, {})
    if _trial is not None:
        settings, lookups = _trial
        entry = settings.get((name, key), entry)
        lookups.append(Lookup(name, key, default, entry))
    return default | entry


@torch.compiler.assume_constant_result
def route(name: str, key: str, default: bool, device: torch.device) -> bool:
    """Whether the way called `name` was measured to win for `key`, or else `default`."""
    return bool(tuned(name, key, {"taken": default}, device)["taken"])


@contextmanager
def trying(settings: Settings) -> Iterator[list[Lookup]]:
    """Serves `settings` in place of the tables' entries, and lists the look-ups that are made meanwhile."""
    global _trial
    previous, _trial = _trial, (settings, [])
    try:
        yield _trial[1]
    finally:
        _trial = previous


def config_table(device: torch.device) -> Table:
    return load_table(describe(device), device)


@functools.cache
def load_table(gpu: Gpu, device: torch.device) -> Table:
    shipped = CONFIG_FOLDER / f"{gpu.architecture}.json"
    table: Table = json.loads(shipped.read_bytes()) if shipped.exists() else {}
    path = cache_path(device)
    try:
        cached = read_cache(path)
    except (OSError, ValueError) as error:
        warnings.warn(f"colofast ignores {path} ({error}); `colofast tune` writes it again", stacklevel=1)
        return table
    return merged(table, cached)


def merged(table: Table, newer: Table) -> Table:
    return table | {name: table.get(name, {}) | entries for name, entries in newer.items()}


def card(device: torch.device) -> str:
    """All that a timing depends on in the hardware."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    details = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", details.read_text()) if details.exists() else None
    instructions = os.environ.get("COLOFAST_INSTRUCTION_SET") or torch.backends.cpu.get_cpu_capability()
    return f"{named[1] if named else platform.machine()}, {instructions.upper()}, {torch.get_num_threads()} threads"


def versions() -> str:
    return f"torch {torch.__version__}, Triton {_version('triton')}, colofast {_version('colofast')}"


def _version(package: str) -> str:
    return next((found.version for found in metadata.distributions(name=package)), "none")


def cache_path(device: torch.device) -> Path:
    # Path.home() would raise for a user who has none, as in some containers.
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    name = "-".join(re.findall(r"[a-z0-9.+]+", f"{card(device)} {versions()}".lower()))
    return Path(home, "colofast", "tuning", f"{name}.json")


def cache_content(table: Table) -> dict[str, object]:
    """With a checksum, because a tile size that is damaged can still be a number."""
    return CACHE_FORMAT | {"checksum": zlib.crc32(json.dumps(table, sort_keys=True).encode()), "entries": table}


def read_cache(path: Path) -> Table:
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    if not isinstance(content, dict) or content != cache_content(content.get("entries", {})):
        raise ValueError("it is damaged, or in another format")
    return content["entries"]

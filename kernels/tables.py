"""What was measured to be fastest on a device: tile sizes, and routes between a kernel and a library call."""

import functools
import json
from pathlib import Path

import torch

from colofast.kernels.launch import Config, describe

CONFIG_FOLDER = Path(__file__).resolve().parent / "configs"


@functools.cache
def config_table(architecture: str) -> dict[str, dict[str, Config]]:
    """kernel name -> key -> configuration, as `python -m bench.tune` measured it on that architecture."""
    path = CONFIG_FOLDER / f"{architecture}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def tuned(name: str, key: str, default: Config, device: torch.device) -> Config:
    """The configuration measured for `key`, or else `default`, which must fit any GPU (99 KB of shared memory).

    A key names a class of inputs, such as "half dim=64". There is no autotuning at run time: it breaks graph capture.
    """
    return default | config_table(describe(device).architecture).get(name, {}).get(key, {})


def route(name: str, key: str, default: bool, device: torch.device) -> bool:
    """Whether the way called `name` was measured to win for `key`, or else `default`."""
    return bool(tuned(name, key, {"taken": default}, device)["taken"])


def bucket(size: int) -> int:
    """The power of two that `size` is filed under."""
    return 1 << max(size - 1, 0).bit_length()

"""Working in several processes, under `accelerate launch`."""

import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import torch
from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs, PartialState
from accelerate.utils import broadcast_object_list

from colofast.devices import default_device

T = TypeVar("T")
_LONGEST_WAIT = timedelta(hours=24)  # for another process, which may be encoding a long video or making samples


def join_processes(device: str | torch.device | None) -> tuple[Accelerator, torch.device]:
    """Under `accelerate launch` each process takes the GPU that it is given, or all work on the CPU."""
    chosen = torch.device(device) if device else None
    launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if launched and chosen and chosen.index is not None:
        raise ValueError(f"several processes cannot share {device}; leave out --device, and use --gpu_ids to launch")
    if launched and sys.platform == "linux" and os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]:
        for library in "GLOO", "NCCL":  # on one machine, they have no reason to listen on the network
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    wanted = chosen or default_device()
    on_cpu = launched and wanted.type == "cpu"
    # The trainer casts; accelerate's choice of precision would bind the process.
    timeout = InitProcessGroupKwargs(backend="gloo" if on_cpu else "nccl", timeout=_LONGEST_WAIT)
    accelerator = Accelerator(mixed_precision="no", cpu=on_cpu, kwargs_handlers=[timeout] if launched else [])
    if accelerator.distributed_type not in (DistributedType.NO, DistributedType.MULTI_GPU, DistributedType.MULTI_CPU):
        raise ValueError(f"cannot run under {accelerator.distributed_type.value}; launch with --multi_gpu")
    is_given_a_gpu = wanted.type != "cpu" and (launched or not chosen)
    return accelerator, accelerator.device if is_given_a_gpu else wanted


def as_in_main_process(value: T) -> T:
    return broadcast_object_list([value])[0]


def in_main_process(action: Callable[[], object]) -> None:
    """Once all processes have come this far, and before any goes on."""
    processes = PartialState()
    processes.wait_for_everyone()
    if processes.is_main_process:
        action()
    processes.wait_for_everyone()

"""Counts what a marked block of code asks of the null GPU. This runs in the process that has one."""

import ctypes
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Block:
    kernels: int = 0  # launched one by one; a library call, a fill or a copy within the card counts as one
    kernel_names: dict[str, int] = field(default_factory=dict)  # Triton's begin with "triton:"
    loads: int = 0  # of compiled kernels, at the first use of each
    captures: int = 0
    capture_priorities: list[int] = field(default_factory=list)  # of the captured streams
    replays: int = 0
    replayed_kernels: int = 0
    synchronizations: int = 0
    copies_to_device: int = 0
    copies_to_host: int = 0
    violations: list[str] = field(default_factory=list)  # what was refused, even if the error was caught
    peak_gib: float = 0  # allocated on the current card, with what was held before the block
    held_gib: float = 0  # before the block

    @property
    def triton_kernels(self) -> int:
        return sum(count for name, count in self.kernel_names.items() if name.startswith("triton:"))

    def read(self, log: str) -> None:
        details = defaultdict(list)
        for line in log.splitlines():
            kind, detail = line.split(" ", 1)
            details[kind].append(detail)
        self.kernels, self.kernel_names = len(details["kernel"]), dict(Counter(details["kernel"]))
        self.loads = len(details["load"])
        self.captures, self.capture_priorities = len(details["capture"]), list(map(int, details["capture"]))
        self.replays, self.replayed_kernels = len(details["replay"]), sum(map(int, details["replay"]))
        self.synchronizations = len(details["synchronization"])
        self.copies_to_device, self.copies_to_host = map(details["copy"].count, ("to_device", "to_host"))
        self.violations = details["violation"]


finished: dict[str, Block] = {}
_earlier_peaks_gib: list[float] = []


def peak_gib() -> float:
    """The most that torch has had allocated on the current card, in and between blocks."""
    import torch

    return max([*_earlier_peaks_gib, torch.cuda.max_memory_allocated() / 2**30])


@contextmanager
def marked(name: str) -> Iterator[Block]:
    """Count what happens inside, on every thread. The block is filled in as it ends. Blocks do not nest."""
    import torch  # here, so that the launcher starts without it

    library = ctypes.CDLL(None)
    library.null_gpu_stop_log.restype = ctypes.c_char_p
    _earlier_peaks_gib.append(peak_gib())
    torch.cuda.reset_peak_memory_stats()
    block = Block(held_gib=torch.cuda.memory_allocated() / 2**30)
    library.null_gpu_start_log()
    try:
        yield block
    finally:
        block.read(library.null_gpu_stop_log().decode())
        block.peak_gib = torch.cuda.max_memory_allocated() / 2**30
        finished[name] = block

"""The instruction set and the threads of a run on a CPU, which hold for our kernels and for every rival alike."""

import argparse
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from colofast.ops import native

STANDARD_THREADS = 2
OUR_VARIABLE = "COLOFAST_INSTRUCTION_SET"
# Inductor takes its vector width from ATen's variable, but would leave the C++ compiler free to use the whole CPU.
LIMITS = {
    "avx512": {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE", "MKL_ENABLE_INSTRUCTIONS": "AVX512"},
    "avx2": {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "TORCHINDUCTOR_CPP_MARCH": "x86-64-v3"},
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--instruction-set", choices=LIMITS, help="on a CPU, for our kernels and for every rival")
    parser.add_argument(
        "--threads", type=_thread_count, help=f"on a CPU; rows of any number but {STANDARD_THREADS} are saved apart"
    )


def _thread_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= (os.cpu_count() or 1):
        raise argparse.ArgumentTypeError(f"must be from 1 to this machine's {os.cpu_count()}, not {text}")
    return int(text)


def variables(instruction_set: str | None, threads: int | None) -> dict[str, str]:
    wanted = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads)) if threads else {}
    if instruction_set:
        wanted |= LIMITS[instruction_set] | dict.fromkeys((OUR_VARIABLE, "ATEN_CPU_CAPABILITY"), instruction_set)
        cache = Path(tempfile.gettempdir(), f"colofast-inductor-{os.getuid()}", instruction_set)
        wanted["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    return wanted


def _are_set(wanted: dict[str, str]) -> bool:
    return wanted.items() <= os.environ.items()


def apply_options(options: argparse.Namespace, module: str, arguments: Sequence[str] | None) -> None:
    """The libraries read their variables as they load, so `python -m module` starts again if any has to change."""
    wanted = variables(options.instruction_set, options.threads)
    if not _are_set(wanted):
        command = [sys.executable, "-m", module, *(sys.argv[1:] if arguments is None else arguments)]
        os.execve(sys.executable, command, os.environ | wanted)


def torch_instruction_set() -> str:
    """Under our names."""
    name = torch.backends.cpu.get_cpu_capability().lower()
    return name if name in LIMITS else "portable"


def card() -> str:
    """A file name for the rows: cpu-avx2, or cpu-avx2-threads-8."""
    threads = torch.get_num_threads()
    return f"cpu-{torch_instruction_set()}" + (f"-threads-{threads}" if threads != STANDARD_THREADS else "")


def unfairness() -> str | None:
    """Why rows measured in this process would not compare like with like."""
    ours, theirs = native.INSTRUCTION_SET, torch_instruction_set()
    if ours is None:
        return "colofast's C++ extension did not load; install it again"
    if ours != theirs:
        return f"our kernels use {ours} and torch uses {theirs}; set both with --instruction-set"
    if ours == "avx2" and OUR_VARIABLE in os.environ and not _are_set(LIMITS[ours]):
        return f"{OUR_VARIABLE} does not hold oneDNN, MKL and Inductor to avx2; use --instruction-set avx2"
    return None

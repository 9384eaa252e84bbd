"""Compiles what the real launchers would launch, for a GPU that need not be present.

Each other module here is one op. It defines `cases(full)`, which yields `Case`s: a sample for CI, or with `full`
every shipped configuration.
"""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from colofast.kernels import launch

SHARED_MEMORY_KIB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}  # the most that one program may have
MULTIPROCESSORS = {80: 108, 89: 128, 90: 132, 100: 148, 120: 170}  # A100, RTX 4090, H100, B200, RTX 5090


@dataclass
class Case:
    name: str
    run: Callable[[], object]  # calls launchers on meta tensors
    tensor_cores: bool | tuple[str, ...] = False  # every kernel must use them, or those with these names
    vector_loads: bool | tuple[str, ...] = True  # likewise
    other_faults: Callable[[object], Iterable[str]] = lambda kernel: ()
    oldest: int = 80  # the first compute capability that can run it


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def sampled_architectures(case, turn):
    """A desktop GPU, which has the least shared memory, and a data-centre one. Six turns go through every pair."""
    kinds = [[sm for sm in kind if sm >= case.oldest] for kind in ((89, 120), (90, 100, 80))]
    return [kind[turn % len(kind)] for kind in kinds]


def compile_launches(run, capability):
    """The compiled kernels that `run` launches on sm_<capability>, specialised as Triton would at run time."""
    driver = mock.Mock()
    driver.get_current_device.return_value = capability  # Triton keeps one cache for each device
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    kernels, real_run = [], triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernels.append(real_run(self, *args, warmup=True, **kwargs))

    gpu = launch.Gpu(f"sm_{capability}", MULTIPROCESSORS[capability])
    with mock.patch.object(triton.JITFunction, "run", compile_only), mock.patch.object(launch, "_query", lambda _: gpu):
        run()
    return kernels


def resources(kernel):
    """(registers, bytes of stack), where any stack means a spill."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()))


def faults(kernel, case, capability):
    def expected(setting):
        return setting if isinstance(setting, bool) else any(name in kernel.name for name in setting)

    ptx = kernel.asm["ptx"]
    if kernel.metadata.shared > SHARED_MEMORY_KIB[capability] * 1024:
        yield f"needs {kernel.metadata.shared} bytes of shared memory"
    if stack := resources(kernel)[1]:
        yield f"spills {stack} bytes"
    if expected(case.tensor_cores) and not re.search(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma", ptx):
        yield "has no tensor-core instruction"
    if expected(case.vector_loads) and not re.search(r"ld\.global\S*\.v[248]\.|cp\.async\.(cg|bulk)", ptx):
        yield "has no vector load"
    yield from case.other_faults(kernel)

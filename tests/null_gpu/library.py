"""Builds the stand-in for CUDA's libraries, and gives the environment that preloads it. It does not import torch."""

import hashlib
import os
import re
import runpy
import shutil
import subprocess
import sys
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

SOURCES = Path(__file__).parent / "csrc"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "colofast-null-gpu"

# Whatever torch calls and csrc/ does not define reports success, but for those that need no card, which stay real.
STOOD_IN_FOR = re.compile(r"__cuda|cuda[A-Z]|cublas(?!LtMat(mulDesc|rixLayout|mulPreference)|LtGetVersion|GetProperty)")
CALLED_BY_OTHERS = {
    "__cudaInitModule",
    "__cudaRegisterManagedVar",
    "cuCtxGetLimit",
    "cuCtxSetCurrent",
    "cuCtxSetLimit",
    "cuDevicePrimaryCtxRetain",
    "cuFuncSetAttribute",
    "cuFuncSetCacheConfig",
    "cuInit",
    "cuModuleUnload",
    "cuOccupancyMaxActiveClusters",
    "cuPointerGetAttributes",
    "cuTensorMapEncodeIm2col",
    "cuTensorMapEncodeTiled",
}


def installed(package: str, path: str) -> Path:
    return Path(str(distribution(package).locate_file(path)))


def obstacle() -> str | None:
    """Why the null GPU cannot run here."""
    cuda = runpy.run_path(str(installed("torch", "torch/version.py")))["cuda"] or ""
    if sys.platform != "linux" or not cuda.startswith("13.") or not find_spec("triton"):
        return "the null GPU needs Linux, Triton and a CUDA 13 build of torch"
    return None if shutil.which("g++") else "the null GPU needs g++"


def symbols_that_torch_needs() -> set[str]:
    libraries = [installed("torch", f"torch/lib/lib{name}.so") for name in ("torch_cuda", "c10_cuda", "torch_python")]
    listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *libraries], text=True)
    return {name for name in re.findall(r" U (\w+)", listing) if STOOD_IN_FOR.match(name)}


def compile_library(folder: Path) -> None:
    names = sorted(symbols_that_torch_needs() | CALLED_BY_OTHERS)
    successes = folder / "successes.c"
    successes.write_text("".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in names))
    subprocess.run(["g++", "-fPIC", "-c", "-x", "c", successes], cwd=folder, check=True)
    headers = [installed("torch", "nvidia/cu13/include"), installed("triton", "triton/backends/nvidia/include")]
    flags = ["-std=c++20", "-O1", "-Wall", "-fPIC", "-shared", "-Wl,-soname,libcuda.so.1"]
    flags += [f"-isystem{path}" for path in headers]
    inputs = [*map(str, SOURCES.glob("*.cpp")), "successes.o", "-ldl"]
    subprocess.run(["g++", *flags, *inputs, "-o", "libcuda.so.1"], cwd=folder, check=True)


def built() -> Path:
    """The folder that holds the library, which is built once for each version of its source and of torch."""
    inputs = [*sorted(SOURCES.glob("*.[ch]*")), Path(__file__), installed("torch", "torch/version.py")]
    folder = CACHE / hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "libcuda.so").exists():
            compile_library(folder)
            (folder / "libcuda.so").symlink_to("libcuda.so.1")
    return folder


def environment(sm: int = 90, gib: float = 80, gpus: int = 1) -> dict[str, str]:
    """The environment of a process that has `gpus` null cards, each of architecture `sm` and with `gib` of memory."""
    folder = built()
    return {
        "TRITON_CACHE_DIR": str(CACHE / "triton"),
        **os.environ,
        "LD_PRELOAD": str(folder / "libcuda.so.1"),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TRITON_INTERPRET": "0",
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        "COLOFAST_VERIFY": "0",  # no kernel would pass
        "COLOFAST_NULL_GPU": "1",
        "NULL_GPU_SM": str(sm),
        "NULL_GPU_GIB": str(gib),
        "NULL_GPU_COUNT": str(gpus),
    }

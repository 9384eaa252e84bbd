"""`python -m tests.native.sanitizer_build FOLDER` builds `colofast._C` with AddressSanitizer. It needs no torch."""

import subprocess
import sys
from pathlib import Path

import pybind11

from colofast._C import INSTRUCTION_SETS  # those that this processor runs

ROOT = Path(__file__).parents[2]


def build(folder):
    options = [
        f"-DCOLOFAST_SANITIZE={';'.join(INSTRUCTION_SETS)}",
        "-DCMAKE_CXX_COMPILER=g++",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
    ]
    subprocess.run(["cmake", "-G", "Ninja", "-S", ROOT, "-B", folder, *options], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)
    (module,) = folder.glob("_C.*.so")
    return module


if __name__ == "__main__":
    build(Path(sys.argv[1]))

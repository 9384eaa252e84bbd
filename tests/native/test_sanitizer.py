"""The C++ kernels under AddressSanitizer, on generated shapes, strides and values."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.native.cases import LARGE, MAKERS

pybind11 = pytest.importorskip("pybind11")
ROOT = Path(__file__).parents[2]


def build(folder):
    options = "-DCOLOFAST_SANITIZE=ON", f"-DPython_EXECUTABLE={sys.executable}", "-DCMAKE_CXX_COMPILER=g++"
    found = f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"
    subprocess.run(["cmake", "-G", "Ninja", "-S", ROOT, "-B", folder, *options, found], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)
    (module,) = folder.glob("_C.*.so")
    return module


def run(module, seeds):
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}.so"], text=True).strip()
        for name in ("libasan", "libstdc++")
    ]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at its exit
        "OMP_WAIT_POLICY": "passive",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", "tests.native.sanitized", module, str(seeds)]
    return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=ROOT, check=False)


@pytest.mark.parametrize("seeds", [30, pytest.param(600, marks=pytest.mark.slow)])
def test_kernels_stay_in_bounds(tmp_path, seeds):
    if sys.platform != "linux" or not all(map(shutil.which, ("g++", "cmake", "ninja"))):
        pytest.skip("needs Linux, GCC, CMake and Ninja")
    module = build(tmp_path)
    assert "ERROR: AddressSanitizer" in run(module, 0).stderr  # so the sanitizer does watch torch's memory
    result = run(module, seeds)
    calls = result.stdout.splitlines()
    assert result.returncode == 0, f"{calls[-1:]}\n{result.stderr}"
    assert len(calls) >= seeds * len(MAKERS) + len(LARGE)

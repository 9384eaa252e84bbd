"""The C++ kernels under AddressSanitizer, on generated shapes, strides and values.

COLOFAST_SANITIZER_BUILD names a folder to keep the build in, so that only what has changed is compiled again.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.native.cases import LARGE, MAKERS

pytest.importorskip("pybind11")
pytest.importorskip("colofast._C")

from tests.native.sanitizer_build import ROOT, build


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
    module = build(Path(os.environ.get("COLOFAST_SANITIZER_BUILD", tmp_path)).resolve())
    assert "ERROR: AddressSanitizer" in run(module, 0).stderr  # so the sanitizer does watch torch's memory
    result = run(module, seeds)
    calls = result.stdout.splitlines()
    assert result.returncode == 0, f"{calls[-1:]}\n{result.stderr}"
    assert len(calls) >= seeds * len(MAKERS) + len(LARGE)

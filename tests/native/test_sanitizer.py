"""The C++ kernels under AddressSanitizer, on generated shapes and values (see generated_layers.cpp)."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def generated_layers(tmp_path_factory):
    if not all(map(shutil.which, ("c++", "cmake", "ninja"))):
        pytest.skip("needs a C++ compiler, CMake and Ninja")
    build = tmp_path_factory.mktemp("sanitize")
    subprocess.run(["cmake", "-G", "Ninja", "-S", ROOT, "-B", build, "-DCOLOFAST_SANITIZE=ON"], check=True)
    subprocess.run(["cmake", "--build", build], check=True)

    def run(*arguments):
        # The leak checker needs ptrace, which containers often refuse.
        environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0", "OMP_WAIT_POLICY": "passive"}
        command = [build / "generated_layers", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, env=environment, check=False)

    return run


@pytest.mark.parametrize("layers", [400, pytest.param(20_000, marks=pytest.mark.slow)])
def test_kernels_stay_in_bounds(generated_layers, layers):
    result = generated_layers(0, layers)
    shapes = result.stdout.splitlines()
    assert result.returncode == 0, f"{shapes[-1:]}\n{result.stderr}"
    assert len(shapes) == layers


def test_sanitizer_sees_a_read_past_the_end(generated_layers):
    result = generated_layers(0, 1, "short")
    assert result.returncode != 0
    assert "heap-buffer-overflow" in result.stderr

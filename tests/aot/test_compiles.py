import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.aot import OPS


@pytest.mark.parametrize("op", OPS)
def test_a_sample_compiles(op):
    pytest.importorskip("triton")
    # A process that defined its kernels for the interpreter cannot compile them.
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.aot", op]
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert ": ok" in result.stdout

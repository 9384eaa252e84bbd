import subprocess
import sys

import pytest

from bench import results
from tests.null_gpu.library import environment, obstacle


def test_an_op_is_recorded_beside_a_bare_launch_of_its_kernel(tmp_path):
    if reason := obstacle():
        pytest.skip(reason)
    command = [sys.executable, "-m", "bench.host", "^modulated_norm", "--turns=1", f"--results={tmp_path}"]
    table = subprocess.check_output(command, cwd=results.ROOT, env=environment(sm=86), text=True).splitlines()
    ours, bare = results.read(tmp_path / "host.csv")
    assert (ours["provider"], bare["provider"], ours["device"]) == ("colofast", "bare launch", "Null GPU sm_86")
    assert ours["kernels_launched"] == bare["kernels_launched"] == "1"
    assert (ours["peak_mib"], bare["peak_mib"]) == ("4", "0")  # two results of 2 MiB
    assert "ms" not in ours and float(ours["host_cpu_us"]) > 0
    assert len(table) == 3 and table[2].startswith("| modulated_norm | forward | bare launch |")

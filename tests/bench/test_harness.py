import math
import os
import subprocess
import sys

import pytest
import torch

from bench import report, results
from bench.measure import floor_ms, measure
from bench.registry import Workload, case_modules
from bench.workers import run_jobs

CPU = torch.device("cpu")


def bench(*arguments):
    environment = os.environ | {"TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "bench", "--small", *arguments]
    result = subprocess.run(command, cwd=results.ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_every_case_runs_and_resumes(tmp_path):
    bench("--results", tmp_path, "--providers", "colofast", "eager")
    rows = results.read(tmp_path / "cpu.csv")
    assert (
        ",".join(rows[0])
        == "case,shape,dtype,mode,provider,ms,p20,p80,peak_mib,floor_ms,error,device,torch,triton,commit"
    )
    assert all(row["ms"] for row in rows)
    declared = {workload.key for module in case_modules() for workload in module.workloads("small")}
    assert set(map(results.key_of, rows)) == declared

    bench("--results", tmp_path, "^modulated_norm .*forward")  # with its compiled rival
    again = results.read(tmp_path / "cpu.csv")
    assert len(again) == len(rows) + 1
    assert all(row["ms"] for row in again)
    assert "timestream" not in bench("--results", tmp_path, "--resume", "--list")


def test_a_wrong_or_failing_provider_gets_no_time():
    def broken():
        raise RuntimeError("no kernel")

    def build(device):
        values = {"eager": 1.0, "colofast": 1.0, "wrong": 1.1, "nan": math.nan}
        providers = {name: lambda x=x: lambda: [torch.ones(2), torch.full((2,), x)] for name, x in values.items()}
        return providers | {"broken": broken}

    rows = measure(Workload("case", "shape", torch.float32, "forward", build), CPU, ())
    assert [row["provider"] for row in rows if "ms" in row] == ["colofast", "eager"]
    assert rows[-1]["note"] == "RuntimeError: no kernel"


def test_floor_is_the_slower_of_arithmetic_and_memory():
    workload = Workload("case", "shape", torch.float16, "forward", dict, flops=798e9, bytes=6e9)
    assert floor_ms(workload, "NVIDIA H100 80GB HBM3") == pytest.approx(2)
    assert floor_ms(workload, "cpu") is None


def test_a_crash_costs_only_its_job():
    outcomes = [
        outcome for _, _, outcome in run_jobs(["1 / 0", "__import__('os')._exit(1)", "7"], len, eval, CPU, 1, 600)
    ]
    assert "ZeroDivisionError" in str(outcomes[0])
    assert str(outcomes[1]) == "crashed its worker"
    assert outcomes[2] == 7


def test_results_for_other_kernels_are_not_current(tmp_path):
    row = dict.fromkeys(results.COLUMNS, "") | {"provider": "colofast"}
    rows = [row | {"case": "old", "sources": "0"}, row | {"case": "new", "sources": results.sources_digest()}]
    results.replace_rows(tmp_path / "card.csv", rows)
    assert results.current_keys(tmp_path / "card.csv") == {("new", "", "", "")}


def test_report_quotes_the_fastest_rival_and_marks_a_loss(tmp_path):
    times = {"colofast": 2.0, "colofast-triton": 0.5, "eager": 8.0, "sdpa-cudnn": 1.0, "compiled": None}
    row = dict.fromkeys(results.COLUMNS, "") | {"case": "colodiff_128", "mode": "sample", "floor_ms": 1.0}
    results.replace_rows(tmp_path / "card.csv", [row | {"provider": name, "ms": ms} for name, ms in times.items()])
    (tmp_path / "docs").mkdir()
    for page, marker in ("README.md", "headline"), ("docs/benchmarks.md", "results"):
        (tmp_path / page).write_text(f"Above\n<!-- {marker} -->\nstale\n<!-- end -->\nBelow\n")
    report.write(tmp_path, tmp_path)
    assert (
        "| 2 | 8 | 1 sdpa-cudnn | **0.50x** | 50% |\n<!-- end -->\nBelow"
        in (tmp_path / "docs/benchmarks.md").read_text()
    )
    assert "stale" not in (tmp_path / "README.md").read_text()

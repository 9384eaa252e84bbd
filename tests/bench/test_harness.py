import itertools
import math
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from bench import cpu, results, run, timing, workers
from bench import measure as measuring
from bench.cases import fused_conv
from bench.measure import floor_ms, measure
from bench.registry import Workload, case_modules
from bench.rivals.weights import DRAWN, RepeatedDraws, sharing_weights
from bench.workers import run_jobs
from colofast.tuning import timing as clocks

CPU = torch.device("cpu")


def bench(*arguments):
    environment = os.environ | {"TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "bench", "--small", *arguments]
    result = subprocess.run(command, cwd=results.ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_every_case_runs_and_resumes(tmp_path):
    bench("--results", tmp_path, "--providers", "colofast", "eager", "--threads", "1")
    path = tmp_path / f"cpu-{cpu.torch_instruction_set()}-threads-1.csv"
    rows = results.read(path)
    assert (
        ",".join(rows[0])
        == "case,shape,dtype,mode,provider,ms,p20,p80,peak_mib,floor_ms,error,device,torch,triton,commit"
    )
    assert all(row["ms"] for row in rows)
    declared = {workload.key for module in case_modules() for workload in module.workloads("small")}
    assert set(map(results.key_of, rows)) == declared

    assert "timestream" not in bench("--results", tmp_path, "--resume", "--list", "--threads", "1")


@pytest.mark.skipif(cpu.torch_instruction_set() == "portable", reason="needs AVX2")
def test_an_instruction_set_reaches_torch_and_has_its_own_file(tmp_path):
    bench("--results", tmp_path, "--instruction-set=avx2", "--threads=1", "--providers", "nnpack", "--", "^vae_encode")
    (row,) = results.read(tmp_path / "cpu-avx2-threads-1.csv")
    assert row["device"] == "1 CPU threads (AVX2)" and row["ms"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the run would be on the GPU")
@pytest.mark.parametrize(
    ("ours", "theirs", "reason"),
    [("avx2", "avx512", "torch uses avx512"), (None, "avx2", "did not load"), ("avx2", "avx2", "does not hold oneDNN")],
)
def test_unlike_instruction_sets_are_refused(ours, theirs, reason, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cpu.native, "INSTRUCTION_SET", ours)
    monkeypatch.setattr(cpu, "torch_instruction_set", lambda: theirs)
    monkeypatch.setenv(cpu.OUR_VARIABLE, "avx2")
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA", raising=False)
    with pytest.raises(SystemExit):
        run.main(["^linear rows=3 ", "--results", str(tmp_path)])
    assert reason in capsys.readouterr().err


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_the_compiled_rival_is_frozen_and_leaves_the_weights_alone():
    workload = next(fused_conv.workloads("small"))
    providers = workload.build(CPU)
    before = providers["eager"]()()
    with measuring.compiler_settings(workload, CPU):
        compiled = providers["compiled"]()
        torch.testing.assert_close(compiled(), before, atol=1e-4, rtol=1e-4)
        with torch.profiler.profile() as profiler:
            compiled()
    assert any("mkldnn::_convolution_pointwise" in event.name for event in profiler.events())
    assert torch.equal(providers["eager"]()(), before)


def test_a_provider_s_layout_does_not_reach_the_weights_it_shares():
    layer = torch.nn.Conv2d(4, 4, 3)
    copy = sharing_weights(layer).to(memory_format=torch.channels_last)
    assert copy.bias.data_ptr() == layer.bias.data_ptr()
    assert layer.weight.is_contiguous() and not copy.weight.is_contiguous()


def test_repeated_draws_fill_a_large_layer_with_distinct_rows():
    with RepeatedDraws():
        weight = torch.nn.Linear(1024, 2500).weight.detach()
    assert torch.equal(weight.view(-1)[DRAWN:], weight.view(-1)[:-DRAWN])
    assert len(weight[:, :4].unique(dim=0)) == 2500
    assert weight.std() == pytest.approx((3 * 1024) ** -0.5, rel=0.01)


@pytest.fixture
def calls_made(monkeypatch):
    """Measures providers whose calls take the given seconds on a pretended clock. Returns the log, and the rows."""
    now, log = [0.0], []
    for module in timing, measuring, clocks:
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: now[0]))

    def set_up(name, seconds):
        log.append(f"set up {name}")

        def call():
            log.append(name)
            now[0] += seconds(now[0])
            return torch.ones(1)

        return call

    def made(**seconds):
        providers = {name: lambda name=name: set_up(name, seconds[name]) for name in seconds}
        return log, measure(Workload("case", "shape", torch.float32, "forward", lambda _: providers), CPU, ())

    return made


def test_a_long_call_is_checked_and_timed_once_before_the_next_is_set_up(calls_made):
    log, _ = calls_made(colofast=lambda now: 4.0, eager=lambda now: 12.0)
    assert log == ["set up eager", "eager", "eager", "set up colofast", "colofast", "colofast", "colofast"]


def test_short_calls_take_turns_so_that_drift_cancels(calls_made):
    log, (ours, eager) = calls_made(**dict.fromkeys(("colofast", "eager"), lambda now: 1e-3 * (1 + now)))
    assert len(list(itertools.groupby(log))) > 20
    assert ours["p80"] > 1.2 * ours["p20"]
    assert ours["ms"] == pytest.approx(eager["ms"], rel=0.02)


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


def test_a_worker_that_has_held_too_much_is_replaced(monkeypatch):
    monkeypatch.setattr(workers, "MOST_HELD_BYTES", 2**20)
    first, second = (outcome for _, _, outcome in run_jobs(["__import__('os').getpid()"] * 2, None, eval, CPU, 1, 600))
    assert isinstance(second, int) and first != second


def test_results_for_other_kernels_are_not_current(tmp_path):
    row = dict.fromkeys(results.COLUMNS, "") | {"provider": "colofast"}
    rows = [row | {"case": "old", "sources": "0"}, row | {"case": "new", "sources": results.sources_digest()}]
    results.replace_rows(tmp_path / "card.csv", rows)
    assert results.current_keys(tmp_path / "card.csv") == {("new", "", "", "")}


def test_the_digest_follows_the_cpp(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "ROOT", tmp_path)
    (tmp_path / "csrc").mkdir()
    digests = set()
    for name in "simd.h", "kernels.cpp", "tile.h":
        (tmp_path / "csrc" / name).write_text("int x;")
        digests.add(results.sources_digest.__wrapped__())
    assert len(digests) == 3

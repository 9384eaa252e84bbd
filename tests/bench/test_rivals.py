import sys

import pytest
import torch

from bench import run
from bench.cases import endogen_ops, group_norm_silu, svd_ops
from bench.registry import case_modules
from bench.rivals import liger
from bench.rivals.compiling import MAX_AUTOTUNE
from colofast.tuning.calls import as_tensors, relative_error

WITH_LIGER = [
    workload
    for module in (endogen_ops, group_norm_silu, svd_ops)
    for workload in module.workloads("small")
    if workload.case != "blend"
]


def test_liger_is_a_rival_only_on_a_gpu_where_it_imports(monkeypatch):
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers.functional", sys)
    assert liger.as_rival(len, torch.device("cuda")) == {"liger": len}
    assert liger.as_rival(len, torch.device("cpu")) == {}
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers.functional", None)
    assert liger.as_rival(len, torch.device("cuda")) == {}


@pytest.mark.gpu  # its kernels call libdevice, which the interpreter lacks
@pytest.mark.parametrize("workload", WITH_LIGER, ids=lambda workload: f"{workload.case}-{workload.mode}")
def test_liger_computes_what_eager_does(workload, device):
    pytest.importorskip("liger_kernel.transformers.functional")
    providers = workload.build(device)
    theirs, eager = (as_tensors(providers[name]()()) for name in ("liger", "eager"))
    assert relative_error(theirs, eager) < 1e-3


def test_max_autotune_is_one_more_rival_for_the_headline_cases(monkeypatch):
    options = []
    monkeypatch.setattr(torch, "compile", lambda function, **given: options.append(given["options"]) or function)
    workloads = run.workloads_by_key("small", True)
    assert list(workloads) == [key for key, workload in run.workloads_by_key("small").items() if workload.headline]
    providers = next(own for own in workloads.values() if own.case == "endogen_b1").build(torch.device("cpu"))
    for name, expected in (MAX_AUTOTUNE, {True}), ("compiled", {None}):
        options.clear()
        providers[name]()
        assert {each.get("max_autotune") for each in options} == expected


def test_patched_models_are_timed_in_a_graph_and_outside_one():
    graphs = {
        own.case: own.graph for module in case_modules() for own in module.workloads("gpu") if own.mode == "forward"
    }
    for case in "patched_latte", "patched_diffusers_latte", "vae_decode_640x512", "svd_unet", "svd_decode":
        assert graphs[case] and not graphs[f"{case}_no_graph"]

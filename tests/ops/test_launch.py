"""The launch that all kernels share, on mock cards."""

import dataclasses
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from colofast.kernels import launch

triton = pytest.importorskip("triton")

CARD = SimpleNamespace(major=9, minor=4, gcnArchName="gfx942:sramecc+:xnack-", multi_processor_count=304)
OPTIONS = {"num_warps": 4, "maxnreg": 255, "launch_pdl": False}


@pytest.mark.parametrize(("hip", "name"), [(None, "sm_94"), ("7.0", "gfx942")])
def test_a_card_has_its_makers_name(monkeypatch, hip, name):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: CARD)
    monkeypatch.setattr(launch, "_query", launch._query.__wrapped__)  # keeps the mock out of the cache
    assert launch.describe(torch.device("cuda:0")) == (name, 304)


@pytest.mark.parametrize("hip", [None, "7.0"])
def test_a_back_end_gets_just_the_options_that_it_takes(monkeypatch, hip):
    from triton.backends.amd.compiler import HIPOptions
    from triton.backends.nvidia.compiler import CUDAOptions

    monkeypatch.setattr(torch.version, "hip", hip)
    kernel = mock.Mock()
    launch.launch({(1,): kernel}, (1,), torch.device("cpu"), rows=3, **OPTIONS)
    taken = {field.name for field in dataclasses.fields(HIPOptions if hip else CUDAOptions)}
    options = {name: value for name, value in (OPTIONS | {"enable_fp_fusion": True}).items() if name in taken}
    kernel.assert_called_once_with(rows=3, **options)


@pytest.mark.parametrize(("hip", "precision"), [(None, "tf32"), ("7.0", "ieee")])
def test_tf32_is_asked_only_of_nvidia(monkeypatch, hip, precision):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision="tf32"))
    assert launch.dot_precision(torch.float32) == precision


@pytest.mark.parametrize(("index", "expected"), [(0, ["launch"]), (1, ["enter cuda:1", "launch", "leave"])])
def test_another_gpu_is_current_for_the_launch_alone(monkeypatch, index, expected):
    events = []

    @contextmanager
    def entered(device):
        events.append(f"enter {device}")
        yield
        events.append("leave")

    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device", entered)
    launch.launch({(1,): lambda **_: events.append("launch")}, (1,), torch.device("cuda", index))
    assert events == expected


def test_sizes_round_as_tritons_do():
    for size in (*range(1, 70), 2**31 - 1, 2**31, 2**31 + 1):
        assert launch.next_power_of_2(size) == triton.next_power_of_2(size)
        assert launch.cdiv(size - 1, 16) == triton.cdiv(size - 1, 16)


@pytest.mark.parametrize(("measured", "may_overlap"), [(None, True), (False, True), (True, True), (True, False)])
def test_dependent_launch_is_taken_only_where_it_was_measured_to_win(monkeypatch, measured, may_overlap):
    from colofast.kernels import decode_launch

    routes = {} if measured is None else {"dependent_launch": measured}
    monkeypatch.setattr(decode_launch, "route", lambda name, key, default, _: routes.get(name, default))
    plan = decode_launch.choose_plan(torch.empty(1, 64), 256, may_overlap)
    assert plan.overlap == bool(measured and may_overlap)

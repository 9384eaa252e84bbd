"""Kernels prove themselves at their first use. Without a GPU, `auto` is made to prefer the interpreted kernels."""

import contextlib
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import colofast
from colofast import ops
from colofast.ops import decode_layer, dispatch, probes, self_check
from tests.ops.cases import CASES

NORM = ops.modulated_norm.__globals__["triton_kernels"]


def start_afresh():
    """As a new process would."""
    dispatch.forget_plans()
    self_check._faults.clear()
    self_check._warned.clear()


@pytest.fixture(autouse=True)
def verdicts(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("COLOFAST_VERIFY", raising=False)
    monkeypatch.setattr(dispatch, "_preferred", lambda x: "triton")
    monkeypatch.setattr(decode_layer, "_may_fuse", lambda x: True)
    start_afresh()
    yield lambda: sorted(tmp_path.rglob("*.json"))
    start_afresh()


@pytest.fixture
def inputs(device):
    return torch.randn(2, 5, 16, device=device), *torch.randn(2, 2, 1, 16, device=device)


@contextlib.contextmanager
def one_warning(text):
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    assert [text in str(each.message) and "\n" not in str(each.message) for each in caught] == [True], caught


def assert_right(inputs):
    found = ops.modulated_norm(*inputs)
    with colofast.backend("torch"):
        torch.testing.assert_close(found, ops.modulated_norm(*inputs), atol=1e-4, rtol=1e-4)


def plant(monkeypatch, launcher, change):
    calls, real = [], getattr(NORM, launcher)
    monkeypatch.setattr(NORM, launcher, lambda *given: (calls.append(given[0].shape), change(real(*given)))[1])
    return calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "triton" in case.kernels])
def test_every_kernel_passes(fp8_device, name, dtype, verdicts):
    with warnings.catch_warnings(action="error", category=UserWarning):
        CASES[name].call(*CASES[name].draw(fp8_device, dtype))
    assert any(path.name.startswith(name.split()[0]) for path in verdicts())


@pytest.mark.parametrize("launcher", ["modulated_norm_fwd", "modulated_norm_bwd"])
@pytest.mark.parametrize("factor", [1.05, torch.nan])
def test_a_wrong_kernel_never_serves_and_is_remembered(inputs, monkeypatch, launcher, factor):
    inputs[0].requires_grad_()
    calls = plant(monkeypatch, launcher, lambda results: [results[0] * factor, *results[1:]])
    counts = []
    for _ in range(2):
        with one_warning("PyTorch serves modulated_norm in place of its kernel, which differs"):
            assert_right(inputs)
            assert_right(inputs)
        start_afresh()
        counts.append(len(calls))
    assert counts[0] == counts[1] > 0


def test_a_missing_compiler_is_said_once_and_not_remembered(inputs, monkeypatch, verdicts):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler.\nPlease specify one")

    monkeypatch.setattr(NORM, "modulated_norm_fwd", fail)
    monkeypatch.setitem(ops.to_uint8_frames.__globals__, "to_uint8_frames_fwd", fail)
    with one_warning("cannot run here: RuntimeError: Failed to find C compiler."):
        assert_right(inputs)
        assert ops.to_uint8_frames(inputs[0].new_ones(1, 3, 2, 2)).min() == 255
    assert not verdicts()


def test_a_sound_kernel_is_checked_once_on_a_small_call(device, monkeypatch):
    calls = plant(monkeypatch, "modulated_norm_fwd", lambda results: results)
    inputs = torch.randn(50, 16, device=device), *torch.randn(2, 16, device=device)
    state = torch.get_rng_state()
    for _ in range(2):
        assert_right(inputs)
        start_afresh()
    assert set(calls[:-2]) == {(1, 19, 16)} and calls[-2:] == [(1, 50, 16)] * 2
    assert torch.equal(state, torch.get_rng_state())


def test_a_damaged_record(inputs, verdicts):
    assert_right(inputs)
    (path,) = verdicts()
    path.write_text('{"format": "colofast kernel ch')
    start_afresh()
    with one_warning("is damaged"):
        assert_right(inputs)
    assert self_check._recorded(path) == ""


def test_a_cache_that_cannot_be_written(inputs, tmp_path):
    (tmp_path / "colofast").write_text("a file in the folder's place")
    with one_warning("cannot write in"):
        assert_right(inputs)
        assert_right([x[0] for x in inputs])


def test_writers_that_share_a_record_never_show_half_of_one(tmp_path):
    def write_and_read(_):
        self_check._record(tmp_path / "a" / "op.json", "")
        return self_check._recorded(tmp_path / "a" / "op.json")

    with ThreadPoolExecutor(4) as pool, warnings.catch_warnings(action="error"):
        assert set(pool.map(write_and_read, range(100))) == {""}


@pytest.mark.parametrize(("variable", "value"), [("COLOFAST_VERIFY", "0"), ("COLOFAST_NULL_GPU", "1")])
def test_nothing_is_checked_or_written_where_that_is_off(inputs, monkeypatch, verdicts, variable, value):
    monkeypatch.setenv(variable, value)
    calls = plant(monkeypatch, "modulated_norm_fwd", lambda results: results)
    assert_right(inputs)
    assert (len(calls), verdicts()) == (1, [])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_first_use_under_checkpointing(inputs, verdicts, reentrant):
    x = inputs[0].requires_grad_()
    checkpoint(lambda x: ops.modulated_norm(x, *inputs[1:])[1].sin(), x, use_reentrant=reentrant).sum().backward()
    with colofast.backend("torch"):
        (expected,) = torch.autograd.grad(ops.modulated_norm(*inputs)[1].sin().sum(), x)
    torch.testing.assert_close(x.grad, expected, atol=1e-4, rtol=1e-4)
    assert verdicts()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_first_use_under_torch_compile(inputs, monkeypatch, dynamic):
    plant(monkeypatch, "modulated_norm_fwd", lambda results: [2 * results[0]])
    compiled = torch.compile(ops.modulated_norm, backend="eager", fullgraph=True, dynamic=dynamic)
    with pytest.warns(UserWarning, match="differs from its reference"):
        found = compiled(*inputs)
    torch.compiler.reset()
    with colofast.backend("torch"):
        torch.testing.assert_close(found, ops.modulated_norm(*inputs))


@given(st.lists(st.integers(2, 40), min_size=3, max_size=3), st.permutations(range(3)), st.integers(1, 3))
def test_a_probe_has_the_layout_of_the_call(sizes, order, parts):
    x = torch.empty(*sizes[:2], parts, sizes[2])[:, :, 0].permute(order)
    (probe,) = probes.draw(probes.describe([x], ["*W"]), x.device)
    assert probe.shape[2] == x.shape[2] and probe.numel() <= x.numel()
    assert sorted(range(3), key=probe.stride) == sorted(range(3), key=x.stride)
    assert (probe.untyped_storage().nbytes() > 4 * probe.numel()) == (parts > 1)

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import colofast
from colofast.ops import add_layer_norm
from tests import checks


def plain(x, weight, bias, branch=None, offset=None):
    total = x if branch is None else x + branch
    moved = total if offset is None else total + offset.unsqueeze(-2)
    return total, F.layer_norm(moved, x.shape[-1:], weight, bias)


def make(shape, device, dtype=torch.float32):
    """x, weight, bias, branch, offset."""
    return [torch.randn(size).to(device, dtype) for size in (shape, shape[2:], shape[2:], shape, shape[::2])]


def check(inputs, backend="triton"):
    checks.check_against_reference(add_layer_norm, inputs, backend, plain)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("count", [3, 4, 5], ids=["alone", "with_branch", "with_offset"])
def test_matches_the_formula(device, dtype, backend, count):
    check(make((2, 11, 320), device, dtype)[:count], backend)  # two spans in each group, the second short


@given(st.integers(1, 3), st.integers(1, 9), st.integers(8, 700), st.booleans(), st.booleans())
def test_any_shape(device, groups, rows, width, has_branch, shared_offset):
    x, weight, bias, branch, offset = make((groups, rows, width), device)
    check([x, weight, bias, branch if has_branch else None, offset[0] if shared_offset else offset])


def test_strided_inputs(device):
    x, weight, bias, branch, offset = make((3, 5, 24), device)
    check([x.mT.contiguous().mT, weight.repeat_interleave(2)[::2], bias, branch, offset.T.contiguous().T])
    check([x.half(), weight.half(), bias.half(), branch.half(), checks.spread_past_int32(offset.half())])


def test_large_mean_with_small_spread(device):
    x, weight, bias = make((1, 4, 768), device)[:3]
    x = 100 + 0.1 * x
    with colofast.backend("triton"):
        y = add_layer_norm(x, weight, bias)[1]
    assert checks.relative_error(y, plain(x.double(), weight.double(), bias.double())[1]) < 2e-4


@pytest.mark.parametrize("trained", [0, 1, 4])
def test_one_input_trains(device, trained):
    inputs = make((2, 5, 24), device)
    leaf = inputs[trained].requires_grad_()
    with colofast.backend("triton"):
        actual, expected = (torch.autograd.grad(op(*inputs)[1].sin().sum(), leaf) for op in (add_layer_norm, plain))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_fp32_vectors_under_autocast(device, backend):
    mixed = [x.half() if x.ndim == 3 else x for x in make((2, 5, 24), device)]
    with colofast.backend(backend), torch.autocast(device.type, torch.float16):
        outputs, gradients = checks.outputs_and_gradients(add_layer_norm, mixed)
    exact = checks.outputs_and_gradients(plain, mixed, torch.float64)
    assert [y.dtype for y in outputs] == [torch.float16] * 2
    assert max(map(checks.relative_error, outputs + gradients, exact[0] + exact[1])) < 2e-3


@pytest.mark.parametrize("shape", [(0, 3, 8), (2, 0, 8)], ids=str)
def test_empty(device, shape):
    check(make(shape, device))


def test_backward_habits_and_compiling(device):
    checks.check_backward_habits(add_layer_norm, make((2, 5, 24), device))
    checks.check_compiles(add_layer_norm, make((2, 3, 24), device))


def test_bad_input():
    x, weight, bias, branch, offset = make((2, 5, 24), "cpu")
    with pytest.raises(ValueError, match=r"\(groups, rows, width\), and got torch.float32 \(5, 24\)"):
        add_layer_norm(x[0], weight, bias)
    with pytest.raises(ValueError, match=r"must be \(24,\), and got \(8,\)"):
        add_layer_norm(x, weight[:8], bias)
    with pytest.raises(ValueError, match="x and branch must have the same dtype"):
        add_layer_norm(x, weight, bias, branch.half())
    with pytest.raises(ValueError, match=r"offset \(24, 2\) does not broadcast"):
        add_layer_norm(x, weight, bias, branch, offset.T)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(32, 1024, 320), (32, 300, 1280), (70000, 1, 64), (2, 9, 4096)], ids=str)
def test_real_sizes(device, dtype, shape):
    check(make(shape, device, dtype))
    checks.check_graph_replay(add_layer_norm, make(shape, device, dtype))

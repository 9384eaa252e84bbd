import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import colofast
from colofast import ops
from tests import checks


def plain(hidden, depth, gamma):
    """Eq. 1 as one would write it."""
    variance, mean = torch.var_mean(hidden, (1, 2, 3), correction=0, keepdim=True)
    return hidden + gamma * (depth - mean) / torch.sqrt(variance + 1e-5)


def inputs(shape, device, dtype=torch.float32, layout=torch.channels_last):
    spread = torch.arange(1, shape[0] + 1).view(-1, 1, 1, 1)  # each frame has statistics of its own
    hidden, depth = torch.randn(shape) * spread + spread, torch.randn(shape) * 2 - 1
    return [*(x.to(device, dtype, memory_format=layout) for x in (hidden, depth)), torch.tensor(0.7).to(device, dtype)]


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("shape", [(3, 24, 5, 7), (2, 40, 15, 21)])
def test_values_and_gradients(device, dtype, shape, backend):
    checks.check_against_reference(ops.pda, inputs(shape, device, dtype), backend, plain)


@given(st.tuples(st.integers(1, 3), st.integers(2, 70), st.integers(1, 9), st.integers(2, 9)), st.booleans())
def test_any_shape_in_mixed_layouts(device, shape, hidden_is_last):
    torch.manual_seed(0)
    hidden, depth, gamma = inputs(shape, device)
    hidden, depth = (hidden, depth.contiguous()) if hidden_is_last else (hidden.contiguous(), depth)
    with colofast.backend("triton"), checks.poisoned():
        ours = checks.outputs_and_gradients(ops.pda, [hidden, depth, gamma])
    exact = checks.outputs_and_gradients(plain, [hidden, depth, gamma], torch.float64)
    torch.testing.assert_close(ours, exact, check_dtype=False, rtol=1e-4, atol=1e-4)
    assert ours[0][0].stride(1) == hidden.stride(1)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_large_mean_with_a_small_spread(device, backend):
    hidden, depth = 100 + 0.1 * torch.randn(2, 2, 48, 16, 16, device=device)
    gamma = torch.tensor(1.0, device=device)
    with colofast.backend(backend):
        aligned = ops.pda(hidden, depth, gamma) - hidden
    assert checks.relative_error(aligned, plain(hidden.double(), depth.double(), 1.0) - hidden) < 1e-3


def test_zero_gamma_changes_nothing_and_still_learns(device):
    hidden, depth, _ = inputs((2, 8, 3, 3), device, torch.float16)
    gamma = torch.zeros(1, device=device, requires_grad=True)  # fp32 beside half activations, as under autocast
    with colofast.backend("triton"):
        out = ops.pda(hidden, depth, gamma)
    assert torch.equal(out, hidden)
    (gradient,) = torch.autograd.grad(out.sum(), gamma)
    expected = (plain(hidden.double(), depth.double(), 1.0) - hidden).sum()
    torch.testing.assert_close(gradient, expected.float().view(1))


def test_frozen_hidden_is_not_kept_for_backward(device):
    hidden, depth, gamma = inputs((2, 8, 3, 3), device)
    depth, gamma = checks.leaves([depth, gamma])
    kept = []
    with (
        colofast.backend("triton"),
        torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x),
    ):
        out = ops.pda(hidden, depth, gamma)
    assert hidden.data_ptr() not in [x.data_ptr() for x in kept]
    expected = torch.autograd.grad(plain(hidden, depth, gamma).square().sum(), [depth, gamma])
    torch.testing.assert_close(torch.autograd.grad(out.square().sum(), [depth, gamma]), expected)


def test_backward_habits(device):
    checks.check_backward_habits(ops.pda, inputs((2, 8, 3, 5), device))


def test_compiles(device):
    checks.check_compiles(ops.pda, inputs((2, 8, 3, 5), device))


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_no_frames(device, backend):
    with colofast.backend(backend):
        (out,), gradients = checks.outputs_and_gradients(ops.pda, inputs((0, 8, 3, 5), device))
    assert out.shape == (0, 8, 3, 5) and gradients[2] == 0


def test_frames_far_apart_in_memory(device):
    hidden, depth, gamma = inputs((2, 8, 3, 5), device, torch.float16, torch.contiguous_format)
    with colofast.backend("triton"):
        assert torch.equal(ops.pda(checks.spread_past_int32(hidden), depth, gamma), ops.pda(hidden, depth, gamma))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"depth": torch.ones(2, 4, 3, 4)}, "same shape"),
        ({"gamma": torch.ones(4)}, "one value"),
        ({"depth": torch.ones(2, 4, 3, 3, dtype=torch.int32)}, "floating-point"),
        ({"hidden": torch.ones(2, 0, 3, 3)}, "values in each frame"),
        ({"eps": -1.0}, "eps"),
    ],
)
def test_bad_input(change, message):
    good = {"hidden": torch.ones(2, 4, 3, 3), "depth": torch.ones(2, 4, 3, 3), "gamma": torch.ones(())}
    with pytest.raises(ValueError, match=message):
        ops.pda(**good | change)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(32, 320, 16, 16), (1, 320, 36, 64), (70_000, 4, 2, 2)])
def test_real_sizes(device, dtype, shape):
    hidden, depth = torch.randn(2, *shape, device=device, dtype=dtype)
    checks.check_against_reference(ops.pda, [hidden, depth, hidden.new_tensor(0.7)])


@pytest.mark.gpu
def test_past_two_billion_values(device):
    hidden = torch.randn(2100, 2**20, device=device, dtype=torch.float16)
    gamma = hidden.new_tensor(0.7)
    torch.testing.assert_close(ops.pda(hidden, hidden, gamma)[-2:], ops.pda(hidden[-2:], hidden[-2:], gamma))


@pytest.mark.gpu
def test_graph_replay(device):
    checks.check_graph_replay(ops.pda, inputs((4, 320, 16, 16), device, torch.float16))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_second_gpu():
    checks.check_second_gpu(ops.pda, inputs((2, 24, 5, 7), "cpu"))

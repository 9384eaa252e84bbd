import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import colofast
from colofast.ops import modulated_norm
from tests import checks


def plain(x, shift, scale, branch=None, gate=None):
    x = x if branch is None else x + gate * branch
    return x, F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


def make(shape, device, dtype=torch.float32, modulation=None):
    """x, shift, scale, branch, gate; the modulations are slices of one tensor, as in a model."""
    lead = modulation if modulation is not None else (shape[0], *[1] * (len(shape) - 2))
    x, branch = torch.randn(2, *shape).to(device, dtype)
    shift, scale, gate = torch.randn(*lead, 3 * shape[-1]).to(device, dtype).chunk(3, -1)
    return [x, shift, scale, branch, gate]


@pytest.mark.parametrize("width", [20, 768, 1152])
@pytest.mark.parametrize("count", [3, 5], ids=["alone", "with_branch"])
def test_matches_the_formula(device, dtype, width, count):
    checks.check_against_reference(modulated_norm, make((2, 3, 3, width), device, dtype)[:count], plain=plain)


def test_reference_matches_the_formula():
    checks.check_against_reference(modulated_norm, make((2, 3, 5, 48), "cpu"), "torch", plain)


@given(st.lists(st.tuples(st.integers(1, 3), st.booleans()), max_size=3))
def test_any_broadcast(device, axes):
    shape, modulation = [size for size, _ in axes], [size if varies else 1 for size, varies in axes]
    checks.check_against_reference(modulated_norm, make((*shape, 24), device, modulation=modulation), plain=plain)


@pytest.mark.parametrize("code_shape", [(5, 40), (3, 1, 40), (2, 1, 5, 40), (40,), ()])
@pytest.mark.parametrize("count", [3, 5], ids=["alone", "with_branch"])
def test_a_code_is_added_in_the_same_pass(device, dtype, code_shape, count):
    x, *rest = make((2, 3, 5, 40), device, dtype)[:count]
    code = torch.randn(code_shape).to(x)
    with colofast.backend("triton"), checks.poisoned(), checks.RecordCustomOps() as recorded:
        ours = modulated_norm(x, *rest, code=code)
    assert recorded.calls[0][1][0].data_ptr() == x.data_ptr()
    exact = plain(x.double() + code.double(), *[y.double() for y in rest])
    for results in zip(ours, plain(x + code, *rest), exact, strict=True):
        checks.assert_as_accurate(*results)


def test_a_code_has_a_gradient_and_may_widen_the_residual(device):
    x, *rest = make((2, 5, 40), device, torch.float16)
    code = torch.randn(5, 40, device=device)
    checks.check_against_reference(
        lambda code, *inputs: modulated_norm(*inputs, code=code),
        [code.half(), x, *rest],
        plain=lambda code, x, *rest: plain(x + code, *rest),
    )
    with colofast.backend("triton"):
        assert modulated_norm(x, *rest, code=code)[0].dtype == torch.float32


def test_large_mean_with_small_spread(device):
    x, shift, scale = make((2, 5, 1536), device)[:3]
    checks.check_against_reference(modulated_norm, [100 + 0.1 * x, shift, scale])


def test_strided_activations(device):
    x, shift, scale, branch, gate = make((2, 4, 4, 32), device)
    checks.check_against_reference(modulated_norm, [x.transpose(1, 2), shift, scale, branch.transpose(1, 2), gate])


def test_modulation_past_int32(device):
    x, shift, scale, branch, gate = make((3, 2, 32), device, torch.float16)
    with colofast.backend("triton"):
        far = modulated_norm(x, shift, checks.spread_past_int32(scale), branch, gate)
        torch.testing.assert_close(far, modulated_norm(x, shift, scale, branch, gate), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(0, 3, 16), (2, 0, 16)])
def test_empty(device, shape):
    checks.check_against_reference(modulated_norm, make(shape, device))


def test_clips_are_independent(device):
    inputs = make((2, 5, 40), device)
    with colofast.backend("triton"):
        together, alone = modulated_norm(*inputs), modulated_norm(*[x[1:] for x in inputs])
    torch.testing.assert_close([y[1:] for y in together], list(alone))


def test_backward_habits(device):
    checks.check_backward_habits(modulated_norm, make((2, 5, 40), device))


@pytest.mark.parametrize("count", [3, 5])
def test_compiles(device, count):
    checks.check_compiles(modulated_norm, make((2, 3, 32), device)[:count])


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_autocast_keeps_the_residual_in_fp32(device, backend):
    x, *rest = make((2, 5, 40), device, torch.float16)
    with colofast.backend(backend), torch.autocast(device.type, torch.float16):
        residual, out = modulated_norm(x.float(), *rest)
    assert (residual.dtype, out.dtype) == (torch.float32, torch.float16)
    assert checks.relative_error(out, plain(x.double(), *[y.double() for y in rest])[1]) < 1e-3


def test_bad_input():
    x, shift, scale, branch, gate = make((2, 5, 16), "cpu")
    with pytest.raises(ValueError, match="both or neither"):
        modulated_norm(x, shift, scale, branch)
    with pytest.raises(ValueError, match=r"shift \(2, 16\) does not broadcast to x \(2, 5, 16\)"):
        modulated_norm(x, shift[:, 0], scale)
    with pytest.raises(ValueError, match="x and branch must have the same shape"):
        modulated_norm(x, shift, scale, branch[:1], gate)
    with colofast.backend("triton"), pytest.raises(ValueError, match="widths up to 4096"):
        modulated_norm(*make((1, 1, 4100), "cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2, 16, 1280, 1024), (70000, 1, 2, 64)], ids=["640x512", "past_the_grid_limit"])
def test_real_sizes(device, dtype, shape):
    checks.check_against_reference(modulated_norm, make(shape, device, dtype), plain=plain)


@pytest.mark.gpu
def test_activations_past_int32(device):
    x = torch.randn(1, 2**21 + 8, 1024, device=device, dtype=torch.float16)
    _, shift, scale = make((1, 1, 1024), device, torch.float16)[:3]
    far = modulated_norm(x, shift, scale)[1][:, -8:]
    torch.testing.assert_close(far, modulated_norm(x[:, -8:], shift, scale)[1], rtol=0, atol=0)


@pytest.mark.gpu
def test_graph_replay(device):
    checks.check_graph_replay(modulated_norm, make((2, 64, 1024), device, torch.float16))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_second_gpu():
    checks.check_second_gpu(modulated_norm, make((2, 5, 40), "cpu"))

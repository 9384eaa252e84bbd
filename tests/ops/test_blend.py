import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import colofast
from colofast.ops import blend
from tests import checks


def plain(x, branch, share, base=None, offset=None):
    share = share.view(-1, 1, 1)
    out = (1 - share) * x + share * ((x if base is None else base) + branch)
    return out if offset is None else out + offset.unsqueeze(-2)


def make(shape, device, dtype=torch.float32):
    """x, branch, share, base, offset."""
    x, branch, base, offset = (torch.randn(size) for size in (shape, shape, shape, shape[::2]))
    return [tensor.to(device, dtype) for tensor in (x, branch, torch.rand(shape[0]), base, offset)]


def check(inputs, backend="triton"):
    checks.check_against_reference(blend, inputs, backend, plain)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("count", [3, 4, 5], ids=["alone", "with_base", "with_offset"])
def test_matches_the_formula(device, dtype, backend, count):
    check(make((3, 37, 512), device, dtype)[:count], backend)  # two bands and two chunks of columns


@given(st.integers(1, 3), st.integers(1, 40), st.integers(1, 100), st.booleans(), st.booleans())
def test_any_shape(device, groups, rows, width, has_base, shared):
    x, branch, share, base, offset = make((groups, rows, width), device)
    check([x, branch, share[:1] if shared else share, base if has_base else None, offset[0] if shared else offset])


@pytest.mark.parametrize("trained", [0, 2, 4])
def test_one_input_trains_and_only_the_share_needs_activations(device, trained):
    inputs, saved = make((2, 5, 24), device), []
    leaf = inputs[trained].requires_grad_()
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.ndim) or x, lambda x: x)
    with colofast.backend("triton"), hooks:
        out = blend(*inputs)
    assert (3 in saved) == (trained == 2)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), leaf) for y in (out, plain(*inputs))))


@pytest.mark.parametrize("shape", [(0, 3, 8), (2, 0, 8)], ids=str)
def test_empty(device, shape):
    check(make(shape, device))


def test_backward_habits_and_compiling(device):
    checks.check_backward_habits(blend, make((2, 5, 24), device))
    checks.check_compiles(blend, make((2, 3, 24), device))


def test_bad_input():
    x, branch, share, base, _ = make((2, 5, 24), "cpu")
    with pytest.raises(ValueError, match=r"share \(4,\) does not broadcast to \(groups,\) = \(2,\)"):
        blend(x, branch, share.repeat(2))
    with pytest.raises(ValueError, match="x and base must have the same shape"):
        blend(x, branch, share, base[:1])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(32, 1024, 320), (32, 300, 1280), (70000, 1, 64)], ids=str)
def test_real_sizes(device, dtype, shape):
    check(make(shape, device, dtype))
    checks.check_graph_replay(blend, make(shape, device, dtype))


@pytest.mark.gpu
def test_past_int32(device):
    x = torch.randn(30, 576 * 1024, 128, device=device, dtype=torch.float16)
    share = torch.rand(30, device=device)
    assert torch.equal(blend(x, x, share)[-1:], blend(x[-1:], x[-1:], share[-1:]))

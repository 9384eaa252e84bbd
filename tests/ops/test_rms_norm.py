from functools import partial

import pytest
import torch
import torch.nn.functional as F

import colofast
from colofast.ops import rms_norm
from tests import checks


def make(shape, device, dtype=torch.float32, branch=True, scale=1):
    x, weight, other = (torch.randn(size).to(device, dtype) for size in (shape, shape[-1], shape))
    return [scale * x, weight, other if branch else None]


def plain(x, weight, branch):
    x = x if branch is None else x + branch
    return x, F.rms_norm(x, weight.shape, weight, 1e-5)


@pytest.mark.parametrize(
    ("shape", "branch", "scale"), [((2, 5, 768), True, 1), ((9, 50), False, 300), ((3, 3), True, 1), ((0, 8), True, 1)]
)
def test_matches_torchs_norm(device, dtype, shape, branch, scale):
    checks.check_against_reference(rms_norm, make(shape, device, dtype, branch, scale), plain=plain)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_dropout_keeps_its_share_rescales_and_masks_the_gradient_alike(device, backend):
    x, weight, branch = checks.leaves([torch.zeros(12, 768).to(device), *make((12, 768), device)[1:]])
    with colofast.backend(backend):
        residual, out = rms_norm(x, weight, branch, dropout=0.25)
        again = rms_norm(x, weight, branch, dropout=0.25)[0]
        assert not rms_norm(x, weight, branch, dropout=1.0)[0].any()
    kept = residual != 0
    assert abs(kept.float().mean() - 0.75) < 0.02
    for other in again != 0, kept.roll(1, 0), kept.roll(1, 1), kept.roll(4, 1):  # independent masks agree at 0.625
        assert abs((kept == other).float().mean() - 0.625) < 0.02
    expected, grads = plain(x, weight, branch * kept / 0.75), (torch.randn_like(x), torch.randn_like(x))
    torch.testing.assert_close((residual, out), expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(results, (x, weight, branch), grads) for results in ((residual, out), expected))
    )


def test_autocast_keeps_the_stream_wide(device):
    x, weight, branch = make((4, 40), device)
    inputs = checks.leaves([x, weight, branch.half()])
    with colofast.backend("triton"), torch.autocast(device.type, torch.float16):
        residual, out = rms_norm(*inputs)
    assert (residual.dtype, out.dtype) == (torch.float32, torch.float16)
    expected = torch.autograd.grad(plain(*inputs)[1].sum(), inputs)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), inputs), expected, rtol=2e-3, atol=1e-4)


def test_backward_habits(device):
    checks.check_backward_habits(partial(rms_norm, dropout=0.3), make((2, 3, 40), device))


def test_compiles(device):
    checks.check_compiles(rms_norm, make((2, 2, 24), device))


@pytest.mark.gpu
def test_each_replay_of_a_graph_drops_anew(device):
    x, weight, branch = make((70000, 64), device)
    rms_norm(x, weight, branch, 0.5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        residual, _ = rms_norm(x, weight, branch, 0.5)
    graph.replay()
    first = residual == x
    graph.replay()
    assert abs((first == (residual == x)).float().mean() - 0.5) < 0.01


def test_bad_input():
    x, weight, branch = make((2, 8), "cpu")
    with pytest.raises(ValueError, match=r"weight \(width,\), and got torch.float32 \(2, 8\) and \(4,\)"):
        rms_norm(x, weight[:4])
    with pytest.raises(ValueError, match="same shape"):
        rms_norm(x, weight, branch[:1])
    with pytest.raises(ValueError, match="dropout must be a probability"):
        rms_norm(x, weight, branch, 1.5)

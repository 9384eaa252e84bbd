import pytest
import torch

import colofast
from colofast.ops import gelu_mlp
from colofast.ops.gelu_mlp import gelu_mlp_ref
from tests import checks


def make(lead, device, dtype=torch.float32, hidden=72, scale=1):
    shapes = [(*lead, 24), (hidden, 24), (hidden,), (16, hidden), (16,)]
    x, *weights = [torch.randn(shape).to(device, dtype) for shape in shapes]
    return [scale * x, *(weight / 4 for weight in weights)]


@pytest.mark.parametrize(("lead", "hidden", "scale"), [((2, 35), 72, 1), ((5,), 300, 30), ((0, 3), 72, 1)])
def test_matches_the_reference(device, dtype, lead, hidden, scale):
    checks.check_against_reference(gelu_mlp, make(lead, device, dtype, hidden, scale))


@pytest.mark.parametrize("hidden", [72, 75], ids=["aligned", "unaligned"])
def test_without_gradients(device, dtype, hidden):
    inputs = make((2, 35), device, dtype, hidden)
    with colofast.backend("triton"):
        ours = gelu_mlp(*inputs)
    exact = gelu_mlp_ref(*[x.double() for x in inputs])
    checks.assert_as_accurate(ours, gelu_mlp_ref(*inputs), exact)


def test_saves_the_hidden_layer_once(device):
    shapes = []
    with colofast.backend("triton"), torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape), id):
        gelu_mlp(*checks.leaves(make((35,), device)))
    assert shapes.count((35, 72)) == 1


def test_backward_habits(device):
    checks.check_backward_habits(gelu_mlp, make((2, 5), device))


def test_compiles(device):
    checks.check_compiles(gelu_mlp, make((2, 5), device))


def test_autocast(device):
    inputs = checks.leaves(make((2, 5), device))
    with colofast.backend("triton"), torch.autocast(device.type, torch.float16):
        out = gelu_mlp(*inputs)
    assert out.dtype == torch.float16
    expected = torch.autograd.grad(gelu_mlp_ref(*inputs).sum(), inputs)
    for actual, wanted in zip(torch.autograd.grad(out.sum(), inputs), expected, strict=True):
        assert checks.relative_error(actual, wanted) < 2e-3


def test_bad_input():
    x, w1, b1, w2, b2 = make((2,), "cpu")
    with pytest.raises(ValueError, match=r"and got \(2, 24\), \(24, 72\)"):
        gelu_mlp(x, w1.T, b1, w2, b2)
    with pytest.raises(ValueError, match="x and w1 must have the same dtype"):
        gelu_mlp(x.half(), w1, b1, w2, b2)

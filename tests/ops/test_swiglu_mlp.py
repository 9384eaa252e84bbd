import pytest
import torch

import colofast
from colofast.ops import swiglu_mlp
from tests import checks


def make(lead, device, dtype=torch.float32, hidden=72, scale=1):
    shapes = [(*lead, 24), (hidden, 24), (hidden, 24), (16, hidden)]
    x, *weights = [torch.randn(shape).to(device, dtype) for shape in shapes]
    return [scale * x, *(weight / 8 for weight in weights)]


@pytest.mark.parametrize(("lead", "hidden", "scale"), [((2, 5), 72, 1), ((3,), 1100, 30), ((0, 3), 72, 1)])
def test_matches_the_reference(device, dtype, lead, hidden, scale):
    checks.check_against_reference(swiglu_mlp, make(lead, device, dtype, hidden, scale))


def test_saves_the_two_products_and_not_the_activation(device):
    shapes = []
    with colofast.backend("triton"), torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape), id):
        swiglu_mlp(*checks.leaves(make((5,), device)))
    assert sorted(shape for shape in shapes if shape[0] == 5) == [(5, 24), (5, 144)]


def test_backward_habits(device):
    checks.check_backward_habits(swiglu_mlp, make((2, 2), device))


def test_compiles(device):
    checks.check_compiles(swiglu_mlp, make((2, 2), device))


@pytest.mark.gpu
def test_graph_replay_of_many_rows(device):
    checks.check_graph_replay(swiglu_mlp, make((70000,), device, torch.bfloat16))


def test_bad_input():
    x, w1, w3, w2 = make((2,), "cpu")
    with pytest.raises(ValueError, match=r"and got \(2, 24\), \(24, 72\)"):
        swiglu_mlp(x, w1.T, w3, w2)
    with pytest.raises(ValueError, match="x and w1 must have the same dtype"):
        swiglu_mlp(x.half(), w1, w3, w2)

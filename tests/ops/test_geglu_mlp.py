import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import colofast
from colofast.ops import geglu_mlp
from tests import checks


def plain(x, w1, b1, w2, b2):
    value, gate = F.linear(x, w1, b1).chunk(2, dim=-1)
    return F.linear(value * F.gelu(gate), w2, b2)


def make(lead, device, dtype=torch.float32, width=24, hidden=72, scale=1):
    shapes = [(*lead, width), (2 * hidden, width), (2 * hidden,), (16, hidden), (16,)]
    x, *weights = [torch.randn(shape).to(device, dtype) for shape in shapes]
    return [scale * x, *(weight * width**-0.5 for weight in weights)]


def check_without_gradients(inputs, backend="triton"):
    with colofast.backend(backend), checks.poisoned(), torch.no_grad():
        ours = geglu_mlp(*inputs)
    checks.assert_as_accurate(ours, plain(*inputs), plain(*[x.double() for x in inputs]))


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(("lead", "hidden", "scale"), [((2, 70), 72, 1), ((5,), 300, 10), ((0, 3), 72, 1)])
def test_matches_the_formula(device, dtype, backend, lead, hidden, scale):
    inputs = make(lead, device, dtype, hidden=hidden, scale=scale)
    checks.check_against_reference(geglu_mlp, inputs, backend, plain)
    check_without_gradients(inputs, backend)


@given(st.integers(1, 140), st.sampled_from([7, 64, 100, 128, 704]), st.integers(1, 140))
def test_the_epilogue_at_any_shape(device, rows, width, hidden):
    check_without_gradients(make((rows,), device, torch.float16, width, hidden))


@pytest.mark.parametrize("trained", range(5))
def test_one_input_trains(device, trained):
    inputs = make((5,), device)
    leaf = inputs[trained].requires_grad_()
    with colofast.backend("triton"):
        torch.testing.assert_close(*(torch.autograd.grad(op(*inputs).sin().sum(), leaf) for op in (geglu_mlp, plain)))


def test_saves_only_the_halves(device):
    shapes = []
    with colofast.backend("triton"), torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape), id):
        geglu_mlp(*checks.leaves(make((35,), device)))
    assert sorted(shape[1] for shape in shapes if shape[0] == 35) == [24, 144]


def test_backward_habits_and_compiling(device):
    checks.check_backward_habits(geglu_mlp, make((2, 5), device))
    checks.check_compiles(geglu_mlp, make((2, 5), device))


def test_autocast(device):
    inputs = make((2, 5), device)
    with colofast.backend("triton"), torch.autocast(device.type, torch.float16):
        (out,), gradients = checks.outputs_and_gradients(geglu_mlp, inputs)
    assert out.dtype == torch.float16
    assert max(map(checks.relative_error, gradients, checks.outputs_and_gradients(plain, inputs)[1])) < 2e-3


def test_bad_input():
    x, w1, b1, w2, b2 = make((2,), "cpu")
    with pytest.raises(ValueError, match=r"and got \(2, 24\), \(72, 24\)"):
        geglu_mlp(x, w1[:72], b1[:72], w2, b2)
    with pytest.raises(ValueError, match="x and w1 must have the same dtype"):
        geglu_mlp(x.half(), w1, b1, w2, b2)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [320, 640, 1280])
def test_real_sizes(device, dtype, width):
    inputs = make((16, 300), device, dtype, width, 4 * width)
    checks.check_against_reference(geglu_mlp, inputs, plain=plain)
    check_without_gradients(inputs)
    checks.check_graph_replay(lambda x: geglu_mlp(x, *inputs[1:]), inputs[:1])


def test_many_rows_go_in_blocks_on_a_cpu(monkeypatch):
    monkeypatch.setitem(geglu_mlp.__globals__, "BLOCK_VALUES", 1000)
    check_without_gradients(make((3, 17), "cpu"), "auto")

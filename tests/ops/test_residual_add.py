import pytest
import torch

import colofast
from colofast.ops import residual_add
from tests import checks


def plain(x, residual, bias):
    return x + bias[:, None, None] + residual


def make(shape, device, dtype=torch.float32):
    x, residual = torch.randn(2, *shape).to(device, dtype)
    return [x.contiguous(memory_format=torch.channels_last), residual, torch.randn(shape[1]).to(device, dtype)]


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("shape", [(2, 128, 3, 5), (3, 21, 7, 9), (0, 8, 2, 2)], ids=str)
def test_matches_the_formula(device, dtype, backend, shape):
    checks.check_against_reference(residual_add, make(shape, device, dtype), backend, plain)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_fp32_bias_leaves_the_dtype(device, backend):
    x, residual, bias = make((1, 8, 2, 2), device)
    with colofast.backend(backend):
        assert residual_add(x.half(), residual.half(), bias).dtype == torch.float16


def test_backward_habits(device):
    checks.check_backward_habits(residual_add, make((2, 8, 3, 3), device))


def test_compiles(device):
    checks.check_compiles(residual_add, make((2, 8, 3, 3), device))


def test_bad_input():
    x, residual, bias = make((2, 8, 3, 3), "cpu")
    with pytest.raises(ValueError, match="x and residual must have the same shape"):
        residual_add(x, residual[:1], bias)


@pytest.mark.gpu
def test_past_int32(device):
    x = torch.randn(2**24 + 8, 128, device=device, dtype=torch.float16)
    assert torch.equal(residual_add(x, x, x[0])[-8:], residual_add(x[-8:], x[-8:], x[0]))

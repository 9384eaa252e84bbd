"""Higher derivatives of attention cost an ordinary pass nothing. `test_contract.py` checks their values."""

import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from colofast.ops.attention_libraries import LIBRARIES
from colofast.ops.sdpa import differentiable_sdpa
from tests.checks import leaves, outputs_and_gradients


def penalty_gradients(function, inputs):
    (slope,) = torch.autograd.grad(function(*inputs).float().sin().sum(), inputs[0], create_graph=True)
    return torch.autograd.grad(slope.square().sum(), inputs)


def test_first_derivatives_are_torchs_own():
    inputs = torch.randn(3, 2, 2, 9, 16)
    ours, plain = (outputs_and_gradients(f, inputs) for f in (differentiable_sdpa, F.scaled_dot_product_attention))
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)


def test_nothing_more_is_kept_alive(device):
    x = torch.randn(2, 2, 9, 16, device=device, requires_grad=True)
    q = x * 2
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        out = differentiable_sdpa(q, q, q)
    storage = weakref.ref(q.untyped_storage())
    del q
    assert out.requires_grad and storage() is None


def test_a_checkpoint_of_many_attentions_is_repeated_only_once_more():
    calls = []

    def stack(x, v):
        calls.append(1)
        for _ in range(3):
            x = differentiable_sdpa(x, x, v)
        return x

    inputs = leaves(torch.randn(2, 1, 2, 5, 8))
    found = penalty_gradients(lambda *given: checkpoint(stack, *given, use_reentrant=False), inputs)
    assert len(calls) == 4  # the forward pass, two backward passes, and the hooks
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(found, penalty_gradients(stack, inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [20, 64])
def test_second_derivatives_of_the_gpu_kernels(device, dim):
    """Flash attention pads a head dim of 20."""
    inputs = leaves(torch.randn(3, 2, 2, 33, dim, device=device) / 2, torch.float16)
    found = penalty_gradients(differentiable_sdpa, inputs)
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(found, penalty_gradients(differentiable_sdpa, inputs), atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("library", LIBRARIES)
def test_other_libraries_refuse_a_second_derivative(monkeypatch, library):
    module = SimpleNamespace(flash_attn_func=torch.addcmul, memory_efficient_attention=torch.addcmul)
    for name in "flash_attn", "xformers.ops":
        monkeypatch.setitem(sys.modules, name, module)
    inputs = leaves(torch.randn(3, 1, 4, 2, 8))
    LIBRARIES[library](*inputs).sum().backward()
    with pytest.raises(ValueError, match="no second derivative"):
        penalty_gradients(LIBRARIES[library], inputs)

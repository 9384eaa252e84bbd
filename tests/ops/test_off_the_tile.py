"""Every kernel once, forward and backward, at a small size off its tiles: what `compute-sanitizer` watches."""

from functools import partial

import pytest
import torch

import colofast
from colofast import ops
from colofast.ops.attention_kernels import add_embedding
from colofast.ops.residual_add import residual_add
from colofast.ops.sample_tokens import TokenSampling, noise_size, sample_tokens
from tests import checks, decoding

FRAMES, TOKENS, IMAGES = (1, 5, 2, 3, 72), (1, 67, 3, 72), (2, 24, 5, 7)


def group_norm(x, weight, bias, input_bias, residual):
    return ops.group_norm_silu(x, 3, weight, bias, input_bias=input_bias, residual=residual)


def rope(qkv):
    return ops.rope(qkv, torch.randn(5, 36, 2, device=qkv.device))


def linear_cross_entropy(x, weight):
    return ops.linear_cross_entropy(x, weight, torch.arange(7, device=x.device))


CALLS = {
    "timestream_attention": (ops.timestream_attention, [FRAMES] * 4 + [(3, 72)]),
    "value_embed_attention": (ops.value_embed_attention, [TOKENS] * 4 + [(3, 72)]),
    "add_embedding": (add_embedding, [FRAMES] * 2 + [(3, 72)]),
    "modulated_norm": (ops.modulated_norm, [(2, 7, 50), (2, 1, 50), (2, 1, 50), (2, 7, 50), (2, 1, 50)]),
    "add_layer_norm": (ops.add_layer_norm, [(2, 37, 50), (50,), (50,), (2, 37, 50), (2, 50)]),
    "blend": (ops.blend, [(2, 37, 50), (2, 37, 50), (2,), (2, 37, 50), (2, 50)]),
    "geglu_mlp": (ops.geglu_mlp, [(7, 24), (100, 24), (100,), (9, 50), (9,)]),
    "gelu_mlp": (ops.gelu_mlp, [(7, 24), (50, 24), (50,), (9, 50), (9,)]),
    "group_norm_silu": (group_norm, [IMAGES, (24,), (24,), (24,), IMAGES]),
    "pda": (ops.pda, [IMAGES, IMAGES, (1,)]),
    "residual_add": (residual_add, [IMAGES, IMAGES, (24,)]),
    "kan_linear_narrow": (ops.kan_linear, [(37, 21), (13, 21), (13, 21, 8), (13, 21)]),
    "kan_linear_wide": (ops.kan_linear, [(37, 5), (1301, 5), (1301, 5, 8), (1301, 5)]),
    "rms_norm": (partial(ops.rms_norm, dropout=0.1), [(2, 7, 50), (50,), (2, 7, 50)]),
    "rope": (rope, [(2, 5, 3, 3, 72)]),
    "swiglu_mlp": (ops.swiglu_mlp, [(7, 24), (50, 24), (50, 24), (9, 50)]),
    "linear_cross_entropy": (linear_cross_entropy, [(7, 24), (50, 24)]),
    "sat_mask_paper": (ops.sat_mask, [(3, 21, 50)]),
    "sat_mask_released": (partial(ops.sat_mask, rule="released"), [(3, 21, 50)]),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_element_is_written(device, name):
    op, shapes = CALLS[name]
    with colofast.backend("triton"), checks.poisoned():
        outputs, gradients = checks.outputs_and_gradients(
            op, [torch.randn(shape).half().to(device) for shape in shapes]
        )
    assert all(x.isfinite().all() and x.any() for x in (*outputs, *gradients))


def test_geglu_epilogue(device):
    inputs = [torch.randn(shape).half().to(device) for shape in CALLS["geglu_mlp"][1]]
    with colofast.backend("triton"), checks.poisoned():
        assert ops.geglu_mlp(*inputs).isfinite().all()


def test_fp8(fp8_device):
    x, code, modulation = (torch.randn(shape, device=fp8_device).half() for shape in [(2, 7, 50), (7, 50), (2, 1, 50)])
    with colofast.backend("triton"), checks.poisoned():
        residual, rows = ops.modulated_norm_fp8(x, modulation, modulation, x, modulation, code=code)
        assert all(y.float().isfinite().all() for y in (residual, rows, ops.to_fp8(x, gelu=True)))


@pytest.mark.parametrize("route", decoding.ROUTES)
def test_decoding(device, route):
    inputs = decoding.layer_inputs(3, 3, 24, 50, 48, device, torch.float16)
    with decoding.on_kernels(route), checks.poisoned():
        outputs = decoding.layer_outputs(inputs, 48)
        noise = torch.ones(3, noise_size(301), device=device)
        tokens = sample_tokens(outputs[1], noise, TokenSampling(top_k=9, top_p=0.5))
    assert all(x.isfinite().all() for x in outputs)
    assert (outputs[1].topk(9).indices == tokens[:, None]).any(1).all()


def test_to_uint8_frames(device):
    with colofast.backend("triton"):
        assert ops.to_uint8_frames(torch.ones(2, 3, 5, 7, device=device)).eq(255).all()

from functools import partial

import pytest
import torch

import colofast
from colofast.ops import rope
from tests import checks


def make(shape, device, dtype=torch.float32):
    clips, length, heads, dim = shape
    angles = 10 * torch.randn(length, dim // 2, device=device)
    table = torch.stack([angles.cos(), angles.sin()], -1)
    return partial(rope, table=table), [torch.randn(clips, length, 3, heads, dim).to(device, dtype)]


@pytest.mark.parametrize("shape", [(2, 3, 12, 64), (1, 5, 3, 72), (2, 1, 1, 2), (0, 3, 2, 8)])
def test_matches_the_reference(device, dtype, shape):
    checks.check_against_reference(*make(shape, device, dtype))


def test_is_a_complex_product_of_adjacent_channels():
    op, (qkv,) = make((2, 5, 3, 8), "cpu")
    turned = (
        torch.view_as_complex(qkv.unflatten(-1, (4, 2))) * torch.view_as_complex(op.keywords["table"])[:, None, None]
    )
    torch.testing.assert_close(op(qkv), (*torch.view_as_real(turned).flatten(-2).unbind(2)[:2], qkv[:, :, 2]))


def test_takes_gradients_in_attentions_layout(device):
    op, inputs = make((2, 3, 2, 8), device)
    checks.check_against_reference(lambda qkv: [x.transpose(1, 2).contiguous() for x in op(qkv)], inputs)


def test_offsets_past_int32(device):
    op, (qkv,) = make((2, 3, 2, 8), device, torch.float16)
    with colofast.backend("triton"):
        torch.testing.assert_close(op(checks.spread_past_int32(qkv, 1)), op(qkv), rtol=0, atol=0)


def test_backward_habits(device):
    checks.check_backward_habits(*make((2, 2, 2, 8), device))


def test_compiles(device):
    checks.check_compiles(*make((2, 2, 2, 8), device))


@pytest.mark.gpu
def test_graph_replay_of_many_tokens(device):
    checks.check_graph_replay(*make((65, 1024, 2, 64), device, torch.bfloat16))


def test_bad_input():
    op, (qkv,) = make((2, 3, 2, 8), "cpu")
    with pytest.raises(ValueError, match=r"shaped \(2, 4, 2\), and got torch.float32 \(3, 4, 2\)"):
        op(qkv[:, :2])
    with pytest.raises(ValueError, match="qkv must be"):
        op(qkv[:, :, :2])

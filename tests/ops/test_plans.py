"""A call that follows a remembered plan gives what a first call would."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

import colofast
from colofast import ops
from colofast.ops import dispatch, plans
from colofast.ops.replay import record

pytest.importorskip("colofast._C")


def assert_right(op, *inputs, **options):
    """The first call plans, the second records and the third replays."""
    first, second, found = (op(*inputs, **options) for _ in range(3))
    torch.testing.assert_close([first, second], [found, found], rtol=0, atol=0)
    with colofast.backend("torch"):
        torch.testing.assert_close(found, op(*inputs, **options), rtol=1e-4, atol=1e-4)
    return found


def test_new_values_and_results_that_stay():
    calls = [(torch.randn(2, 5, 16), *torch.randn(2, 2, 1, 16)) for _ in range(3)]
    results = [assert_right(ops.modulated_norm, *inputs) for inputs in calls]
    for (residual, y), (x, shift, scale) in zip(results, calls, strict=True):
        assert residual is x
        torch.testing.assert_close(y, F.layer_norm(x, (16,), eps=1e-6) * (1 + scale) + shift)


def test_arguments_that_were_one_tensor_may_differ_later():
    q, k, v = torch.randn(3, 1, 6, 2, 8)
    for inputs in (q, q, q), (q, k, v), (v, k, k):
        assert_right(ops.value_embed_attention, *inputs)


def test_strides_and_settings_are_part_of_the_signature():
    x, (weight, bias) = torch.randn(2, 6, 6, 6), torch.randn(2, 6)
    for images in x.permute(0, 3, 1, 2), x.permute(0, 3, 2, 1), x:
        for groups, eps in (2, 1e-5), (3, 1e-5), (3, 1.0):
            assert_right(ops.group_norm_silu, images, groups, weight, bias, eps)
    with pytest.raises(ValueError, match="num_groups"):
        ops.group_norm_silu(x, 3.0, weight, bias, 1.0)


def test_gradients_and_autocast_after_inference():
    x, weight = torch.randn(1, 9, 9, 4).permute(0, 3, 1, 2), torch.randn(4, 4, 3, 3)
    with torch.inference_mode():
        ops.fused_conv(x, weight)
    assert not ops.fused_conv(x, weight).is_inference()
    with torch.autocast("cpu"):
        assert ops.fused_conv(x, weight).dtype == torch.bfloat16
    weight.requires_grad_()
    with torch.no_grad():
        assert not ops.fused_conv(x, weight).requires_grad
    assert ops.fused_conv(x, weight).requires_grad


def test_a_plan_keeps_no_tensor_and_draws_no_number():
    x, state = torch.randn(3, 7, 2, 24), torch.get_rng_state()
    held = weakref.ref(x)
    ops.value_embed_attention(x, x, x)
    del x
    gc.collect()
    assert held() is None
    assert torch.equal(state, torch.get_rng_state())


def attend(x):
    return ops.attention_kernels.attend([x.unsqueeze(2)] * 3, None, None, "native").squeeze(2)


@pytest.mark.parametrize(
    "work",
    [
        lambda x, y: attend(x),
        lambda x, y: attend(2 * x[:, 1:].flip(1)) + y[:, 1:],
        lambda x, y: (attend(y)[:, 1:], x, [attend(x).mul_(y).sum(1), None]),
        lambda x, y: attend(attend(x).transpose(1, 2).contiguous()).flatten(1).chunk(2, 1),
    ],
)
def test_a_replay_gives_what_the_function_does_whatever_was_recorded(work):
    same = torch.randn(1, 6, 2, 8)
    recorded, replay = record(work, [same, same])
    x, y = torch.randn(3, 1, 6, 2, 8)[1:]
    assert replay is not work
    torch.testing.assert_close([recorded, replay(x, y)], [work(same, same), work(x, y)], rtol=0, atol=0)


def test_what_a_replay_could_not_follow_is_not_replayed():
    x, outside = torch.randn(2, 1, 6, 2, 8)
    for work in (
        lambda x: attend(x) + outside,
        lambda x: attend(x) if x.sum() > 0 else attend(-x),
        lambda x: attend(x).view(torch.int32) + 1,
        lambda x: sum(attend(x) for _ in range(20)),
    ):
        assert record(work, [x])[1] is work


def test_replayed_gradients():
    q, k, v = (torch.randn(1, 3, 4, 2, 8, requires_grad=True) for _ in range(3))
    assert_right(lambda: torch.autograd.grad(ops.timestream_attention(q, k, v, v).sin().sum(), (q, k, v)))


def test_plans_are_made_once_and_their_number_is_bounded(monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 2)
    made = []
    op = dispatch.Op("sum", "", lambda x: (made.append(len(x)), dispatch.Ways(torch.sum))[1], None)
    assert [op(torch.ones(n)).item() for n in (1, 2, 1, 3, 1)] == [1, 2, 1, 3, 1]
    assert made == [1, 2, 3, 1]


def test_a_result_may_be_changed_in_place_on_every_call():
    x, table = torch.randn(5, 7, 24, requires_grad=True), torch.randn(24)
    with colofast.backend("native"):
        for _ in range(4):
            residual, out = ops.modulated_norm(x, table, table, x, table)
            residual += out
            with torch.no_grad():
                constant = ops.kan_linear(x, torch.randn(24, 24), torch.randn(24, 24, 8))
            constant += x
            assert residual.requires_grad and constant.requires_grad

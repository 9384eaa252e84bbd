"""What every op with C++ kernels must do, on generated shapes and strides."""

import random

import pytest
import torch

import colofast
from colofast import ops
from tests import checks
from tests.native import cases
from tests.native.cases import LARGE, MAKERS, generated

pytest.importorskip("colofast._C")
each_op = pytest.mark.parametrize("maker", MAKERS, ids=lambda maker: maker.__name__)
WINOGRAD_ERROR = 1e-5


def assert_accurate(op, inputs):
    """Within the usual rule, or for a convolution within Winograd's, in training and in inference."""
    floor = WINOGRAD_ERROR if getattr(op, "__name__", "") == "convolve" else 0
    with colofast.backend("native"), checks.poisoned():
        ours = checks.outputs_and_gradients(op, inputs)
        inferred = checks.as_tuple(op(*inputs))
    # torch's own convolution fails backward on some strides.
    copies = [x if x is None else x.clone(memory_format=torch.contiguous_format) for x in inputs]
    with colofast.backend("torch"):
        plain, exact = (checks.outputs_and_gradients(op, copies, dtype) for dtype in (torch.float32, torch.float64))
    for found, part, factor in (ours[0], 0, 2), (inferred, 0, 2), (ours[1], 1, 3):
        for index, results in enumerate(zip(found, plain[part], exact[part], strict=True)):
            if not checks.relative_error(results[0], results[2]) <= floor:
                checks.assert_as_accurate(*results, factor, f"{('output', 'gradient')[part]} {index}")


@each_op
@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 400), marks=pytest.mark.slow)], ids=len)
def test_any_shape_and_strides(maker, seeds, instruction_set, kernel_calls):
    for seed in seeds:
        kernel_calls.clear()
        assert_accurate(*generated(maker, seed))
        assert kernel_calls, seed


@pytest.mark.parametrize("name", LARGE)
def test_large_inputs_give_the_same_bits_on_any_number_of_threads(name, instruction_set):
    op, inputs = generated(LARGE[name], 0)
    assert_accurate(op, inputs)
    results = []
    with colofast.backend("native"), pytest.MonkeyPatch.context() as patch:
        for threads in 1, 2, 7:
            patch.setattr(
                torch, "get_num_threads", lambda threads=threads: threads
            )  # torch's own sums stay as they are
            results.append(checks.outputs_and_gradients(op, inputs))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("name", LARGE)
def test_auto_runs_the_kernels_both_ways(name, kernel_calls):
    op, inputs = generated(LARGE[name], 1)
    op(*inputs)
    forward = len(kernel_calls)
    checks.outputs_and_gradients(op, inputs)
    assert 0 < 2 * forward < len(kernel_calls)


@each_op
@pytest.mark.parametrize("fault", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_never_becomes_a_wrong_number(maker, fault, instruction_set):
    for seed in range(12):
        op, inputs = generated(maker, seed)
        rng = random.Random(seed)
        spoiled = inputs[0] if maker is cases.kan else rng.choice([x for x in inputs if x is not None])
        spoiled[tuple(map(rng.randrange, spoiled.shape))] = fault
        with colofast.backend("native"):
            ours = checks.as_tuple(op(*inputs))
        with colofast.backend("torch"):
            exact = checks.as_tuple(op(*(x if x is None else x.double() for x in inputs)))
        for found, expected in zip(ours, exact, strict=True):
            is_finite = found.isfinite()
            torch.testing.assert_close(found[is_finite].double(), expected[is_finite], rtol=1e-3, atol=1e-3)


@each_op
def test_views_that_are_negated_lazily(maker):
    op, inputs = generated(maker, 7)
    with colofast.backend("native"):
        expected = op(*inputs), checks.outputs_and_gradients(op, inputs)
        negated = [x if x is None else x.neg_()._neg_view() for x in inputs]
        torch.testing.assert_close(
            (op(*negated), checks.outputs_and_gradients(op, negated)), expected, rtol=1e-4, atol=1e-4
        )


@each_op
def test_backward_habits(maker):
    checks.check_backward_habits(*generated(maker, 2), "native")


@each_op
def test_compiles(maker):
    if maker is cases.sat_mask:  # torch.compile cannot make a generator
        checks.check_compiles(lambda x: ops.sat_mask(x, p_max=0), [torch.randn(2, 16, 4)], "native")
    else:
        op, inputs = generated(maker, 3)
        checks.check_compiles(op, [x if x is None else x.contiguous() for x in inputs], "native")


@each_op
def test_second_derivatives(maker):
    op, inputs = generated(maker, 4)

    def second(backend, dtype):
        given = checks.leaves(inputs, dtype)
        present = [x for x in given if x is not None]
        with colofast.backend(backend), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            loss = sum(y.sin().sum() for y in checks.as_tuple(op(*given)))
            first = torch.autograd.grad(loss, present, create_graph=True)
            return torch.autograd.grad(sum(g.square().sum() for g in first), present)

    assert max(map(checks.relative_error, second("native", torch.float32), second("torch", torch.float64))) < 1e-3


@pytest.mark.parametrize("maker", [cases.any_conv, cases.linear, cases.group_norm, cases.modulated_norm, cases.kan])
def test_forward_mode_takes_the_reference(maker):
    op, (x, *rest) = generated(maker, 5)
    x, direction = x.contiguous(), torch.randn(x.shape)
    op(x, *rest)  # a plan made now must not serve below
    found = torch.func.jvp(lambda x: op(x, *rest), (x,), (direction,))[1]
    with colofast.backend("torch"):
        torch.testing.assert_close(found, torch.func.jvp(lambda x: op(x, *rest), (x,), (direction,))[1])
    assert all(tangent.any() for tangent in checks.as_tuple(found))


@each_op
def test_an_empty_batch(maker):
    op, inputs = generated(maker, 6)
    batch = len(inputs[0])
    has_batch = {cases.any_conv: (0, 2, 5), cases.linear: (0,), cases.kan: (0,), cases.group_norm: (0, 3, 4)}
    chosen = has_batch.get(maker, [n for n, x in enumerate(inputs) if x is not None and x.ndim > 2])
    inputs = [
        x[:0] if n in chosen and x is not None and x.ndim > 1 and len(x) == batch else x for n, x in enumerate(inputs)
    ]
    with colofast.backend("native"):
        assert all(len(y) == 0 for y in checks.outputs_and_gradients(op, inputs)[0])


def test_a_large_mean_keeps_a_small_spread(instruction_set):
    op, inputs = cases.conv(random.Random(0), 1, 2, 8, (30, 30), 8)
    inputs[0] = 100 + 0.1 * inputs[0]
    assert_accurate(op, inputs)


def test_large_scores_have_finite_gradients(instruction_set):
    assert_accurate(ops.value_embed_attention, list(30 * torch.randn(3, 1, 130, 2, 16)))


@pytest.mark.parametrize("op", [ops.timestream_attention, ops.fused_conv], ids=["attention", "conv"])
def test_offsets_past_int32(op):
    x = torch.randn(2, 3, 3, 2, 16) if op is ops.timestream_attention else torch.randn(2, 3, 3, 3)
    far = checks.spread_past_int32(x)
    arguments = (x, x) if op is ops.timestream_attention else (x,)
    with colofast.backend("native"):
        torch.testing.assert_close(op(*arguments, far), op(*arguments, x), rtol=0, atol=0)

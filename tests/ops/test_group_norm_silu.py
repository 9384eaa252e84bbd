from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import colofast
from colofast.kernels import group_norm_silu as kernels
from colofast.ops import group_norm_silu
from tests import checks


def fused(x, weight, bias, input_bias=None, residual=None, groups=4, silu=True):
    return group_norm_silu(x, groups, weight, bias, 1e-6, input_bias=input_bias, residual=residual, silu=silu)


def plain(x, weight, bias, input_bias=None, residual=None, groups=4, silu=True):
    total = x if input_bias is None else x + input_bias.view(*input_bias.shape, *[1] * (x.ndim - 2))
    total = total if residual is None else total + residual
    y = F.group_norm(total.contiguous(), groups, weight, bias, 1e-6)
    y = F.silu(y) if silu else y
    return y if residual is None else (total, y)


def make(shape, device, dtype=torch.float32):
    """x, weight, bias, input_bias, residual. The activations are channels-last, and each channel has its own mean."""
    samples, channels, *spatial = shape
    x, residual = (torch.randn(2, samples, *spatial, channels) + torch.randn(channels)).to(device, dtype)
    return [x.movedim(-1, 1), *torch.randn(3, channels).to(device, dtype), residual.movedim(-1, 1)]


def check(inputs, backend="triton", **options):
    checks.check_against_reference(partial(fused, **options), inputs, backend, partial(plain, **options))


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("count", [3, 4, 5], ids=["alone", "with_bias", "with_residual"])
def test_matches_the_formula(device, dtype, backend, count):
    check(make((2, 128, 11, 7), device, dtype)[:count], backend, groups=32)  # two spans, the second with one tile


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_residual_without_bias_or_activation(device, backend):
    x, weight, bias, _, residual = make((2, 24, 5, 3), device)
    check([x, weight, bias, None, residual], backend, silu=False)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("count", [4, 5], ids=["alone", "with_residual"])
def test_a_bias_for_each_sample(device, backend, count):
    x, weight, bias, _, residual = make((3, 24, 5, 3), device)
    check([x, weight, bias, torch.randn(3, 24, device=device), residual][:count], backend)


@pytest.mark.parametrize(("channels", "groups"), [(320, 4), (132, 3), (768, 2), (6, 1)])
def test_widths_off_the_tile(device, channels, groups):
    check(make((1, channels, 5, 7), device), groups=groups)


@given(st.integers(1, 2), st.integers(1, 3), st.integers(5, 12), st.lists(st.integers(1, 6), max_size=3))
def test_any_shape(device, samples, groups, group_width, spatial):
    check(make((samples, groups * group_width, *spatial), device), groups=groups)


def test_statistics_merge_over_several_tiles_of_spans(device, monkeypatch):
    real = kernels._group_meta
    monkeypatch.setattr(kernels, "_group_meta", lambda *args: real(*args) | {"BLOCK_P": 2})
    x, *rest = make((1, 128, 300), device)
    check([x + torch.linspace(0, 9, 300, device=device), *rest[:3]])  # each span has its own mean


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_large_mean_with_small_spread(device, backend):
    x, weight, bias = make((1, 32, 24, 24), device)[:3]
    x = 100 + 0.1 * x
    with colofast.backend(backend):
        y = fused(x, weight, bias)
    # A mean of 100 is itself rounded by up to 4e-6, which is 3e-5 of this spread. E[x²] - E[x]² errs by about 1e-1.
    assert checks.relative_error(y, plain(x.double(), weight.double(), bias.double())) < 1e-4


def test_large_activations_have_finite_gradients(device, dtype):
    x, weight, bias = make((1, 16, 6, 6), device, dtype)[:3]
    check([3000 * x, 100 * weight, bias])


def test_reference_is_the_same_without_gradients():
    inputs = make((2, 16, 5, 5), "cpu")[:4]
    before = inputs[0].clone()
    with torch.no_grad():
        y = fused(*inputs)
    torch.testing.assert_close(y, plain(*inputs))
    assert torch.equal(inputs[0], before)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_other_layouts_give_channels_last(device, backend):
    x, weight, bias, input_bias, residual = make((2, 16, 5, 5), device)
    inputs = [x.contiguous(), weight.repeat_interleave(2)[::2], bias, input_bias, residual.transpose(2, 3)]
    check(inputs, backend)
    with colofast.backend(backend):
        assert all(y.is_contiguous(memory_format=torch.channels_last) for y in fused(*inputs))


@pytest.mark.parametrize("count", [4, 5])
def test_samples_past_int32(device, count):
    near = make((3, 16, 6), device, torch.float16)[:count]
    far = [checks.spread_past_int32(x.mT).mT if x.ndim == 3 else x for x in near]
    with colofast.backend("triton"):
        results = [checks.outputs_and_gradients(fused, inputs) for inputs in (far, near)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_empty_batch(device, backend):
    with colofast.backend(backend), checks.poisoned():
        outputs, gradients = checks.outputs_and_gradients(fused, make((0, 16, 3, 3), device))
    assert [y.shape for y in outputs] == [(0, 16, 3, 3)] * 2
    assert not any(gradient.any() for gradient in gradients)


def test_samples_are_independent(device):
    x, weight, bias = make((2, 16, 5, 5), device)[:3]
    x[0, 0, 0, 0] = torch.nan
    with colofast.backend("triton"):
        together, alone = fused(x, weight, bias), fused(x[1:], weight, bias)
    torch.testing.assert_close(together[1:], alone)
    assert together[0, :4].isnan().all() and together[0, 4:].isfinite().all()


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_fp32_parameters_under_autocast(device, backend):
    inputs = make((2, 16, 5, 5), device)
    mixed = [x.half() if x.ndim > 1 else x for x in inputs]
    with colofast.backend(backend), torch.autocast(device.type, torch.float16):
        outputs, gradients = checks.outputs_and_gradients(fused, mixed)
    exact = checks.outputs_and_gradients(plain, mixed, torch.float64)
    assert [y.dtype for y in outputs] == [torch.float16] * 2
    for ours, expected in zip(outputs + gradients, exact[0] + exact[1], strict=True):
        assert checks.relative_error(ours, expected) < 2e-3


def test_backward_habits(device):
    checks.check_backward_habits(fused, make((2, 16, 5, 3), device))


@pytest.mark.parametrize("count", [3, 5])
def test_compiles(device, count):
    checks.check_compiles(fused, make((1, 16, 3, 3), device)[:count])


def test_bad_input():
    x, weight, bias, input_bias, residual = make((2, 16, 3, 3), "cpu")
    with pytest.raises(ValueError, match="divisor of the 16 channels, and got 5"):
        fused(x, weight, bias, groups=5)
    with pytest.raises(ValueError, match=r"input_bias must be .* \(16,\) to suit x \(2, 16, 3, 3\), and got .* \(8,\)"):
        fused(x, weight, bias, input_bias[:8])
    with pytest.raises(ValueError, match="x and residual must have the same dtype"):
        fused(x, weight, bias, residual=residual.half())
    with pytest.raises(ValueError, match="x and weight must have the same device"):
        fused(x, weight.to("meta"), bias)
    with pytest.raises(ValueError, match="at least one pixel"):
        fused(x[:, :, :0], weight, bias)
    with pytest.raises(ValueError, match="eps must be zero or more"):
        group_norm_silu(x, 4, weight, bias, -1.0)
    with colofast.backend("triton"), pytest.raises(ValueError, match="a group's channels up to 4096, not 5000"):
        fused(*make((1, 5000), "cpu"), groups=1)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 128, 240, 320), (4, 512, 64, 80), (70000, 128, 2)], ids=str)
def test_real_sizes(device, dtype, shape):
    check(make(shape, device, dtype), groups=32)


@pytest.mark.gpu
def test_one_sample_past_int32(device):
    """A sample of many copies of one image has that image's statistics, and so its results."""
    x, weight, bias = make((1, 128, 64, 64), device, torch.float16)[:3]
    tall = x.movedim(1, -1).repeat(1, 4100, 1, 1).movedim(-1, 1)
    results = []
    for image in tall.requires_grad_(), x.requires_grad_():
        y = fused(image, weight, bias)
        results.append([part[:, :, -64:].clone() for part in (y, *torch.autograd.grad(y, image, y))])
    for far, near in zip(*results, strict=True):
        assert checks.relative_error(far, near) < 1e-3


@pytest.mark.gpu
def test_graph_replay(device):
    checks.check_graph_replay(fused, make((2, 128, 64, 80), device, torch.float16))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_second_gpu():
    checks.check_second_gpu(fused, make((2, 16, 5, 5), "cpu"))

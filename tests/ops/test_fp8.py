import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

import colofast
from colofast import ops
from colofast.ops import fp8
from tests import checks


def assert_rounded_to_nearest(rows, exact, slack=1e-5):
    """e4m3 has three bits of mantissa, and below 2⁻⁶ a spacing of 2⁻⁹. `slack` is the error in computing `exact`."""
    exact, peak = exact.double(), exact.double().abs().amax(-1, keepdim=True)
    assert rows.values.dtype == torch.float8_e4m3fn
    torch.testing.assert_close(rows.scales.double(), peak / 448, rtol=slack, atol=1e-14)
    allowed = torch.maximum(exact.abs() / 16, peak / 448 / 1024) + slack * peak
    assert ((rows.float() - exact).abs() <= allowed).all()


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("gelu", [False, True])
@pytest.mark.parametrize("width", [20, 1152])
@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
def test_each_row_is_rounded_on_its_own_scale(fp8_device, dtype, backend, gelu, width):
    x = (torch.randn(2, 2, width) * torch.tensor([[1e-3, 1], [30, 0]])[..., None]).to(fp8_device, dtype)
    with colofast.backend(backend), checks.poisoned():
        rows = ops.to_fp8(x, gelu=gelu)
    assert_rounded_to_nearest(rows, F.gelu(x.double(), approximate="tanh") if gelu else x)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(0, 3), max_size=3), st.integers(1, 70), st.booleans())
def test_any_shape_and_stride(fp8_device, lead, width, strided):
    x = torch.randn(*lead, width, 1 + strided, device=fp8_device)[..., 0]
    with colofast.backend("triton"):
        assert_rounded_to_nearest(ops.to_fp8(x), x)


def test_rows_past_int32(fp8_device):
    x = torch.randn(3, 32, device=fp8_device).half()
    with colofast.backend("triton"):
        assert_rounded_to_nearest(ops.to_fp8(checks.spread_past_int32(x)), x)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_overflow_is_not_hidden(fp8_device, backend, bad):
    x = torch.randn(2, 32, device=fp8_device)
    x[1, 3] = bad
    with colofast.backend(backend):
        assert ops.to_fp8(x).float().isfinite().all(1).tolist() == [True, False]


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("count", [3, 5], ids=["alone", "with_branch"])
def test_the_norm_rounds_its_own_result(fp8_device, backend, count):
    shapes = [(2, 3, 72), (2, 1, 72), (2, 1, 72), (2, 3, 72), (2, 1, 72)][:count]
    inputs = [torch.randn(shape, device=fp8_device, requires_grad=True) for shape in shapes]
    for code in None, torch.randn(3, 72, device=fp8_device):
        with colofast.backend(backend), checks.poisoned():
            residual, rows = ops.modulated_norm_fp8(*inputs, code=code)
        with colofast.backend("torch"):
            expected = ops.modulated_norm(*inputs, code=code)
        torch.testing.assert_close(residual, expected[0])
        assert_rounded_to_nearest(rows, expected[1])


def test_compiles(fp8_device):
    def both(x, shift):
        return ops.modulated_norm_fp8(x, shift, shift, code=shift)[1].float(), ops.to_fp8(x, gelu=True).float()

    inputs = torch.randn(2, 3, 32, device=fp8_device), torch.randn(3, 32, device=fp8_device)
    with colofast.backend("triton"):
        torch.testing.assert_close(torch.compile(both, fullgraph=True, backend="aot_eager")(*inputs), both(*inputs))


def operands(rows, width, out, device):
    x = torch.randn(*rows, width) * torch.rand(*rows, 1).mul(4).exp()
    weight = torch.randn(out, width) * torch.rand(out, 1).mul(-4).exp() / width**0.5
    return [y.to(device, torch.float16) for y in (x, weight, torch.randn(out))]


@pytest.mark.parametrize(
    ("rows", "width", "out"), [((1, 17), 64, 48), pytest.param((16, 1280), 4096, 1024, marks=pytest.mark.gpu)]
)
def test_the_product_has_the_error_of_two_roundings(fp8_device, rows, width, out):
    x, weight, bias = operands(rows, width, out, fp8_device)
    rounded = ops.to_fp8(x), ops.to_fp8(weight)
    actual = ops.fp8_linear(*rounded, bias)
    assert actual.dtype == torch.float16
    assert 0.02 < checks.relative_error(actual, F.linear(x.float(), weight.float(), bias.float())) < 0.045
    assert checks.relative_error(actual, F.linear(rounded[0].float(), rounded[1].float(), bias.float())) < 5e-3


def test_the_gpu_call_meets_torchs_rules_for_a_scaled_product():
    with FakeTensorMode():
        x, weight = (
            fp8.Fp8Rows(torch.empty(*lead, 64, dtype=fp8.FP8, device="cuda"), torch.empty(*lead, 1, device="cuda"))
            for lead in [(2, 17), (48,)]
        )
        out = fp8.fp8_linear_scaled_mm(x, weight, torch.empty(48, dtype=torch.float16, device="cuda"))
    assert (out.shape, out.dtype) == ((2, 17, 48), torch.float16)


def test_says_what_a_gpu_lacks(monkeypatch):
    gpu = torch.device("cuda")
    monkeypatch.setattr(fp8, "capability", lambda device: (8, 6))
    assert "8.9 or later (RTX 40, L4, H100), and this GPU has 8.6" in fp8.linear_obstacle(gpu, torch.float16, 64)
    monkeypatch.setattr(fp8, "capability", lambda device: (8, 9))
    assert fp8.linear_obstacle(gpu, torch.float16, 64) is None
    assert "fp16 or bf16" in fp8.linear_obstacle(gpu, torch.float32, 64)


def test_bad_input():
    x, weight, bias = operands((3,), 24, 16, "cpu")
    with pytest.raises(ValueError, match="multiples of 16, not 16 and 24"):
        ops.fp8_linear(ops.to_fp8(x), ops.to_fp8(weight), bias)
    with pytest.raises(ValueError, match=r"got \(3, 24\), \(24, 16\), \(16,\)"):
        ops.fp8_linear(ops.to_fp8(x), ops.to_fp8(weight.T), bias)
    with pytest.raises(ValueError, match="floating point"):
        ops.to_fp8(torch.ones(3, dtype=torch.int32))


@pytest.mark.gpu
def test_graph_replay(fp8_device):
    def linear(x, weight, bias):
        return ops.fp8_linear(ops.to_fp8(x, gelu=True), ops.to_fp8(weight), bias)

    checks.check_graph_replay(linear, operands((256,), 1024, 512, fp8_device))

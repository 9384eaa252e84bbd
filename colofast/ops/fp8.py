"""Linear layers in fp8 (e4m3), with a scale for each token and for each output channel. For inference only."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from colofast.ops.backend import HAS_TRITON, capability, check_alike, current_backend
from colofast.ops.dispatch import Ways, beyond, on_triton, op
from colofast.ops.kernel_op import kernel_op

if HAS_TRITON:
    from colofast.kernels.fp8 import to_fp8_fwd

FP8 = torch.float8_e4m3fn
MAX_WIDTH = 8192  # a row stays in one program's registers


class Fp8Rows(NamedTuple):
    """Stands for `values * scales`."""

    values: Tensor  # e4m3 (..., width)
    scales: Tensor  # fp32 (..., 1)

    def float(self) -> Tensor:
        return self.values.float() * self.scales


def hardware_obstacle(device: torch.device) -> str | None:
    if device.type == "cuda" and (found := capability(device)) < (8, 9):
        return f"it needs compute capability 8.9 or later (RTX 40, L4, H100), and this GPU has {found[0]}.{found[1]}"
    return None if device.type in ("cuda", "cpu", "meta") else f"{device.type} has no fp8"


def linear_obstacle(device: torch.device, dtype: torch.dtype, *widths: int) -> str | None:
    """Why `fp8_linear` cannot give `dtype` there. A CPU takes the same widths as a GPU, since it stands in for one."""
    if any(width % 16 for width in widths):
        return f"it needs widths that are multiples of 16, not {' and '.join(map(str, widths))}"
    needs_half = device.type == "cuda" and dtype not in (torch.float16, torch.bfloat16)
    return hardware_obstacle(device) or (
        f"on a GPU it needs fp16 or bf16 around it, not {dtype}" if needs_half else None
    )


def to_fp8_ref(x: Tensor, gelu: bool = False) -> Fp8Rows:
    x = F.gelu(x.float(), approximate="tanh") if gelu else x.float()
    peak, largest = x.abs().amax(-1, keepdim=True).clamp_min(1e-12), torch.finfo(FP8).max
    return Fp8Rows((x * (largest / peak)).to(FP8, memory_format=torch.contiguous_format), peak / largest)


@kernel_op("to_fp8")
def _to_fp8(x: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
    return to_fp8_fwd(x if x.stride(1) == 1 else x.contiguous(), gelu)


@_to_fp8.register_fake
def _(x: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=FP8), x.new_empty((x.shape[0], 1), dtype=torch.float32)


def _fused(x: Tensor, gelu: bool) -> Fp8Rows:
    values, scales = _to_fp8(x.reshape(-1, x.shape[-1]), gelu)
    return Fp8Rows(values.view(x.shape), scales.view(*x.shape[:-1], 1))


@op("to_fp8", "*W")
def _apply(x: Tensor, gelu: bool) -> Ways:
    if x.ndim == 0 or x.shape[-1] == 0 or not x.is_floating_point():
        raise ValueError(f"x must be floating point and shaped (..., width), and got {x.dtype} {tuple(x.shape)}")
    return on_triton(to_fp8_ref, _fused, beyond(MAX_WIDTH, x.shape[-1], "widths") or hardware_obstacle(x.device))


def to_fp8(x: Tensor, *, gelu: bool = False) -> Fp8Rows:
    """Rounds to e4m3, with each row scaled so that its largest magnitude is e4m3's largest.

    Args:
        x: (..., width).
        gelu: Whether to take the tanh GELU first.

    Returns:
        `values`, shaped like `x`, and fp32 `scales` (..., 1).

    Example:
        >>> rows = ops.to_fp8(torch.randn(4, 16))
    """
    return _apply(x.detach(), gelu)


def fp8_linear_ref(x: Fp8Rows, weight: Fp8Rows, bias: Tensor) -> Tensor:
    with torch.autocast(bias.device.type, enabled=False):
        return F.linear(x.float(), weight.float(), bias.float()).to(bias.dtype)


def fp8_linear_scaled_mm(x: Fp8Rows, weight: Fp8Rows, bias: Tensor) -> Tensor:
    # Without fast accumulation, torch's kernel for scales by row is much slower (pytorch/ao#1325).
    out = torch._scaled_mm(
        x.values.reshape(-1, x.values.shape[-1]),
        weight.values.T,
        x.scales.reshape(-1, 1),
        weight.scales.view(1, -1),
        bias,
        out_dtype=bias.dtype,
        use_fast_accum=True,
    )
    return out.view(*x.values.shape[:-1], len(bias))


def fp8_linear(x: Fp8Rows, weight: Fp8Rows, bias: Tensor) -> Tensor:
    """A linear layer on fp8 tensor cores. A CPU multiplies the same rounded values in fp32, which saves no time.

    Args:
        x: `to_fp8` of (..., in).
        weight: `to_fp8` of (out, in). Both widths are multiples of 16.
        bias: (out,). The result has its dtype.

    Example:
        >>> y = ops.fp8_linear(ops.to_fp8(torch.randn(4, 16)), ops.to_fp8(torch.randn(32, 16)), torch.zeros(32))
    """
    if weight.values.shape != (*bias.shape, x.values.shape[-1]) or bias.ndim != 1:
        found = ", ".join(str(tuple(tensor.shape)) for tensor in (x.values, weight.values, bias))
        raise ValueError(f"fp8_linear takes (..., in), (out, in) and (out,), and got {found}")
    check_alike("device", x=x.values, weight=weight.values, bias=bias)
    if obstacle := linear_obstacle(bias.device, bias.dtype, *weight.values.shape):
        raise ValueError(f"cannot use fp8: {obstacle}")
    on_tensor_cores = bias.is_cuda and current_backend() != "torch"
    return (fp8_linear_scaled_mm if on_tensor_cores else fp8_linear_ref)(x, weight, bias.detach())

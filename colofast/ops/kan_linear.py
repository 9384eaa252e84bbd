"""The KAN layer: a SiLU term and a B-spline on every edge."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colofast.ops import kan_linear_native
from colofast.ops.b_splines import b_splines, uniform_knots
from colofast.ops.backend import HAS_TRITON, check_alike, compute_dtype, exceeds, is_training
from colofast.ops.dispatch import Way, Ways, op
from colofast.ops.kernel_op import kernel_op, needs_reference, reference_gradients

MAX_ROWS = 2**31 - 2**16  # offsets are 64-bit, but row numbers, with a tile to spare, are not
KERNELS: dict[str, Any] = {"native": kan_linear_native}
if HAS_TRITON:
    from colofast.kernels import kan_linear as triton_kernels

    KERNELS["triton"] = triton_kernels


def kan_linear_ref(
    x: Tensor, base_weight: Tensor, spline_weight: Tensor, spline_scaler: Tensor | None, grid: Tensor, spline_order: int
) -> Tensor:
    if spline_scaler is not None:
        spline_weight = spline_weight * spline_scaler.unsqueeze(-1)
    bases = b_splines(x, grid, spline_order).to(x.dtype)
    return F.linear(F.silu(x), base_weight) + F.linear(bases.flatten(-2), spline_weight.flatten(1))


@kernel_op("kan_linear")
def _forward(
    x: Tensor,
    base: Tensor,
    spline: Tensor,
    scaler: Tensor | None,
    grid: Tensor,
    order: int,
    dtype: torch.dtype,
    backend: str,
) -> Tensor:
    return KERNELS[backend].kan_linear_fwd(x, base, spline, scaler, grid, order, dtype)


@_forward.register_fake
def _(
    x: Tensor,
    base: Tensor,
    spline: Tensor,
    scaler: Tensor | None,
    grid: Tensor,
    order: int,
    dtype: torch.dtype,
    backend: str,
) -> Tensor:
    return x.new_empty((x.shape[0], base.shape[0]), dtype=dtype)


def _empty_gradients(
    dy: Tensor,
    x: Tensor,
    base: Tensor,
    spline: Tensor,
    scaler: Tensor | None,
    grid: Tensor,
    order: int,
    backend: str,
    for_x: bool,
    for_weights: bool,
) -> Any:
    """Room for the gradients of x, base, spline and scaler; those that are not wanted have no elements."""
    wanted = [x if for_x else None, *((base, spline, scaler) if for_weights else [None] * 3)]
    return tuple(x.new_empty(0) if tensor is None else tensor.new_empty(tensor.shape) for tensor in wanted)


@kernel_op("kan_linear_backward")
def _backward(
    dy: Tensor,
    x: Tensor,
    base: Tensor,
    spline: Tensor,
    scaler: Tensor | None,
    grid: Tensor,
    order: int,
    backend: str,
    for_x: bool,
    for_weights: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    gradients = _empty_gradients(dy, x, base, spline, scaler, grid, order, backend, for_x, for_weights)
    KERNELS[backend].kan_linear_bwd(dy, x, base, spline, scaler, grid, order, gradients)
    return gradients


_backward.register_fake(_empty_gradients)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, grid, ctx.order, _, ctx.backend = inputs
    ctx.save_for_backward(*tensors, grid.clone())  # DDP rewrites buffers in place before each forward pass


def _in_one_dtype(x: Tensor, base: Tensor, spline: Tensor, scaler: Tensor | None, grid: Tensor, order: int) -> Tensor:
    dtype = torch.promote_types(x.dtype, base.dtype)  # they differ under autocast
    weights = base.to(dtype), spline.to(dtype), None if scaler is None else scaler.to(dtype)
    return kan_linear_ref(x.to(dtype), *weights, grid, order)


def _gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, base, spline, scaler, grid = ctx.saved_tensors
    needed = ctx.needs_input_grad[:4]
    gradients: Sequence[Tensor | None]
    if needs_reference([dy]):
        reference = partial(_in_one_dtype, grid=grid, order=ctx.order)
        gradients = reference_gradients(reference, (x, base, spline, scaler), [dy])
    else:
        gradients = _backward(dy, x, base, spline, scaler, grid, ctx.order, ctx.backend, needed[0], any(needed[1:]))
    return *(gradient if need else None for gradient, need in zip(gradients, needed, strict=True)), *[None] * 4


_forward.register_autograd(_gradients, setup_context=_save)


def _check(x: Tensor, base: Tensor, spline: Tensor, scaler: Tensor | None, grid: Tensor | None, order: int) -> None:
    if spline.ndim != 3 or not 0 <= order < spline.shape[2]:
        raise ValueError(
            f"spline_weight must be (out, in, grid_size + spline_order) with grid_size >= 1 and spline_order >= 0, "
            f"and got {tuple(spline.shape)} with spline_order {order}"
        )
    outputs, inputs, bases = spline.shape
    shapes = (
        ("x", x, (*x.shape[:-1], inputs)),
        ("base_weight", base, (outputs, inputs)),
        ("spline_scaler", scaler, (outputs, inputs)),
        ("grid", grid, (inputs, bases + order + 1)),
    )
    for name, tensor, shape in shapes:
        if tensor is not None and tensor.shape != shape:
            raise ValueError(
                f"{name} is {tuple(tensor.shape)}, but spline_weight {tuple(spline.shape)} "
                f"of order {order} needs {shape}"
            )
    if not x.is_floating_point():
        raise ValueError(f"x must be floating point like spline_weight ({spline.dtype}), and got {x.dtype}")
    check_alike("device", x=x, base_weight=base, spline_weight=spline, spline_scaler=scaler, grid=grid)
    check_alike("dtype", base_weight=base, spline_weight=spline, spline_scaler=scaler)
    if x.dtype != spline.dtype and compute_dtype(x) != compute_dtype(spline):  # autocast may reconcile them
        check_alike("dtype", x=x, spline_weight=spline)


def _kernel_obstacle(x: Tensor, grid: Tensor, order: int) -> str | None:
    """Why neither kernel back end can serve a call."""
    if not 1 <= order <= 3:
        return f"it takes spline orders 1 to 3, not {order}"
    if exceeds(x.numel(), MAX_ROWS * x.shape[-1]):
        return f"it takes up to {MAX_ROWS} rows, and x is {tuple(x.shape)}"
    return "it gives no gradient for the knots" if is_training(grid) else None


def _fused(backend: str, x: Tensor, base: Tensor, spline: Tensor, scaler: Any, grid: Tensor, order: int) -> Tensor:
    if x.ndim == 2:  # two reshapes would be a tenth of a one-row call
        return _forward(x, base, spline, scaler, grid, order, compute_dtype(x), backend)
    return _fused(backend, x.reshape(-1, x.shape[-1]), base, spline, scaler, grid, order).view(*x.shape[:-1], len(base))


def _on_even_knots(work: Any, x: Tensor, base: Tensor, spline: Tensor, scaler: Any, grid: Tensor, order: int) -> Tensor:
    knots = torch.linspace(-2.2, 2.2, grid.shape[1], device=grid.device).to(grid.dtype)
    return work(x, base, spline, scaler, knots.expand(grid.shape), order)


@op("kan_linear", "+I OI OIK OI IK", trial=_on_even_knots)
def _apply(x: Tensor, base: Tensor, spline: Tensor, scaler: Tensor | None, grid: Tensor, order: int) -> Ways:
    _check(x, base, spline, scaler, grid, order)
    obstacle = _kernel_obstacle(x, grid, order)
    for_cpu = obstacle or kan_linear_native.native_obstacle(x, spline.shape[2])
    backends = {
        "triton": Way(partial(_fused, "triton"), obstacle),
        "native": Way(partial(_fused, "native"), for_cpu, casts=True),
    }
    return Ways(kan_linear_ref, backends if x.numel() and len(base) else {}, spline.numel())


def kan_linear(
    x: Tensor,
    base_weight: Tensor,
    spline_weight: Tensor,
    spline_scaler: Tensor | None = None,
    *,
    grid_range: Sequence[float] = (-1, 1),
    spline_order: int = 3,
    grid: Tensor | None = None,
) -> Tensor:
    """`y[o] = Σ_i base_weight[o, i] SiLU(x[i]) + Σ_i spline_scaler[o, i] Σ_k spline_weight[o, i, k] B_k(x[i])`.

    Args:
        x: (..., in).
        base_weight: (out, in).
        spline_weight: (out, in, G + order).
        spline_scaler: (out, in).
        grid_range: The B-splines lie on G even intervals over it, continued by `spline_order` more on each side.
        spline_order: The kernels serve 1 to 3, and the reference any.
        grid: Each input's knots in ascending order, (in, G + 2 order + 1), in place of `grid_range`.

    Example:
        >>> ops.kan_linear(torch.randn(4, 16), torch.randn(32, 16), torch.randn(32, 16, 8)).shape
        torch.Size([4, 32])
    """
    if grid is None:
        _check(x, base_weight, spline_weight, spline_scaler, None, spline_order)
        _, inputs, bases = spline_weight.shape
        knots = uniform_knots(bases - spline_order, spline_order, grid_range, dtype=x.dtype, device=x.device)
        grid = knots.expand(inputs, -1)
    return _apply(x, base_weight, spline_weight, spline_scaler, grid, spline_order)

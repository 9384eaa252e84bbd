"""A language model's output matrix and its loss, a chunk of rows at a time, so that the logits never all exist.

Each chunk's gradients are taken while its logits are at hand, so nothing is computed twice. Backward only scales them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colofast.ops.backend import HAS_TRITON, check_alike, compute_dtype, exceeds, transform_obstacle
from colofast.ops.dispatch import Ways, beyond, on_triton, op
from colofast.ops.kernel_op import kernel_op, needs_reference, reference_gradients

if HAS_TRITON:
    from colofast.kernels.linear_cross_entropy import cross_entropy_

MAX_VOCAB = 16384  # a row stays in one program's registers
CHUNK_LOGITS_GPU, CHUNK_LOGITS_CPU = 2**27, 2**22
MAX_CHUNK_ROWS = 8192
_HEADROOM = 64  # keeps a chunk's sum for the weight's gradient inside fp16


def linear_cross_entropy_ref(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The specification, which holds all the logits."""
    logits = F.linear(x, weight).flatten(0, -2)
    return F.cross_entropy(logits.to(_wide(logits)), targets.flatten())


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _cross_entropy_torch_(logits: Tensor, targets: Tensor, gradient: bool) -> Tensor:
    """What the kernel does, in plain PyTorch."""
    scores, index = logits.log_softmax(1, dtype=_wide(logits)), targets[:, None]
    losses = -scores.gather(1, index)
    if gradient:
        torch.exp(scores, out=logits).scatter_(1, index, torch.expm1(-losses).to(logits.dtype))
    return losses[:, 0]


@kernel_op("linear_cross_entropy")
def _forward(
    x: Tensor, weight: Tensor, targets: Tensor, fused: bool, needs_x: bool, needs_weight: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, and the gradients of their sum, which are empty where they are not needed."""
    losses, dx, dweight = _empty_results(x, weight, targets, fused, needs_x, needs_weight)
    if not len(x):
        dweight.zero_()
    row_losses: Callable[[Tensor, Tensor, bool], Tensor] = cross_entropy_ if fused else _cross_entropy_torch_
    chunk = min(max((CHUNK_LOGITS_GPU if x.is_cuda else CHUNK_LOGITS_CPU) // len(weight), 1), MAX_CHUNK_ROWS)
    for start in range(0, len(x), chunk):
        rows = slice(start, start + chunk)
        logits = x[rows] @ weight.T
        losses[rows] = row_losses(logits, targets[rows].contiguous(), needs_x or needs_weight)
        if needs_x:
            torch.mm(logits, weight, out=dx[rows])
        if needs_weight and x.dtype == dweight.dtype:
            dweight.addmm_(logits.T, x[rows], beta=int(start > 0))
        elif needs_weight:
            (dweight if start else dweight.zero_()).add_(logits.T @ (x[rows] / _HEADROOM), alpha=_HEADROOM)
        del logits  # or two chunks would be alive at once
    return losses, dx, dweight


@_forward.register_fake
def _empty_results(
    x: Tensor, weight: Tensor, targets: Tensor, fused: bool, needs_x: bool, needs_weight: bool
) -> tuple[Tensor, Tensor, Tensor]:
    losses, dx = x.new_empty(x.shape[:1], dtype=_wide(x)), x.new_empty(x.shape if needs_x else 0)
    return losses, dx, x.new_empty(weight.shape if needs_weight else 0, dtype=_wide(x))


class _MeanLoss(torch.autograd.Function):
    """Takes the weight in its own dtype, so that under autocast its gradient is never rounded to half precision."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, fused: bool, trains: bool) -> Tensor:
        needs_x, needs_weight = trains and x.requires_grad, trains and weight.requires_grad
        valid = targets.clamp(0, len(weight) - 1)
        losses, dx, dweight = _forward(x, weight.to(x.dtype), valid, fused, needs_x, needs_weight)
        ctx.save_for_backward(x, weight, targets, dx, dweight)
        ctx.rows = max(len(x), 1)
        return torch.where(valid == targets, losses, torch.nan).mean()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, targets, *summed = ctx.saved_tensors
        if needs_reference([grad]):
            dx, dweight = reference_gradients(lambda x, w: _at_once(x, w.to(x.dtype), targets), (x, weight), [grad])
            return dx, dweight, None, None, None
        # One dimension makes the product fp32: in half precision the scale itself could overflow or vanish.
        scale = (grad / ctx.rows).reshape(1)
        dx, dweight = (saved * scale if saved.ndim == 2 else None for saved in summed)
        return dx, dweight, None, None, None


def _in_chunks(fused: bool, x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    rows = x.to(compute_dtype(x)).reshape(-1, weight.shape[1])
    return _MeanLoss.apply(rows, weight, targets.reshape(-1), fused, torch.is_grad_enabled())


def _at_once(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    valid = targets.clamp(0, len(weight) - 1)
    loss = linear_cross_entropy_ref(x.reshape(-1, weight.shape[1]), weight, valid)
    return loss.masked_fill((valid != targets).any(), torch.nan)


@op("linear_cross_entropy", "+W VW +")
def _apply(x: Tensor, weight: Tensor, targets: Tensor) -> Ways:
    if weight.ndim != 2 or 0 in weight.shape or x.shape != (*targets.shape, weight.shape[1]):
        found = ", ".join(str(tuple(tensor.shape)) for tensor in (x, weight, targets))
        raise ValueError(f"linear_cross_entropy takes (..., width), (vocab, width), (...), and got {found}")
    if targets.dtype != torch.int64 or not x.is_floating_point() or compute_dtype(x) != compute_dtype(weight):
        raise ValueError(
            "x and weight must share a floating dtype and targets be int64, "
            f"and got {x.dtype}, {weight.dtype} and {targets.dtype}"
        )
    check_alike("device", x=x, weight=weight, targets=targets)
    # One chunk saves no memory, and scaling its gradients afterwards would cost a pass over the weight.
    is_small = x.is_cpu and x.dtype == weight.dtype == compute_dtype(x) == _wide(x)
    is_small = is_small and not exceeds(targets.numel() * len(weight), CHUNK_LOGITS_CPU)
    reference = _at_once if is_small or transform_obstacle() else partial(_in_chunks, False)
    return on_triton(reference, partial(_in_chunks, True), beyond(MAX_VOCAB, len(weight), "vocabularies"))


def linear_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The mean cross-entropy of the logits `x @ weight.T`, in fp32. The logits never all exist at once.

    Args:
        x: (..., width).
        weight: (vocab, width).
        targets: int64 (...). One outside the vocabulary makes the loss NaN: a check would stall the GPU.

    Example:
        >>> loss = ops.linear_cross_entropy(torch.randn(4, 16), torch.randn(50, 16), torch.tensor([3, 1, 4, 1]))
    """
    return _apply(x, weight, targets)

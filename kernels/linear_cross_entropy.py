"""A row's cross-entropy, and its gradient in place of its logits: one read and one write, with fp32 only on chip."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofast.kernels.launch import launch, next_power_of_2
from colofast.kernels.tables import tuned


@triton.jit
def _cross_entropy_kernel(
    logits_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    losses_ptr: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK_V: tl.constexpr,
    GRADIENT: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK_V)
    logits_ptr += row * VOCAB
    target = tl.load(targets_ptr + row).to(tl.int32)
    # Measured from the target's logit, so that every thread has read it before the reductions let any overwrite it.
    logits = tl.load(logits_ptr + cols, cols < VOCAB, -float("inf")).to(tl.float32)
    logits -= tl.load(logits_ptr + target).to(tl.float32)
    highest = tl.max(logits, 0)
    weights = tl.exp(logits - highest)
    total = tl.sum(weights, 0)
    tl.store(losses_ptr + row, highest + tl.log(total))
    if GRADIENT:
        tl.store(logits_ptr + cols, weights * (1.0 / total) - (cols == target).to(tl.float32), cols < VOCAB)


def cross_entropy_(logits: Tensor, targets: Tensor, gradient: bool) -> Tensor:
    """Each row's fp32 loss. With `gradient`, contiguous `logits` become softmax - one-hot. Targets must be valid."""
    rows, vocab = logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    block = next_power_of_2(vocab)
    config = tuned("cross_entropy", f"block={block}", {"num_warps": min(max(block // 1024, 1), 16)}, logits.device)
    launch(
        _cross_entropy_kernel,
        (rows,),
        logits.device,
        logits_ptr=logits,
        targets_ptr=targets,
        losses_ptr=losses,
        VOCAB=vocab,
        BLOCK_V=block,
        GRADIENT=gradient,
        **config,
    )
    return losses

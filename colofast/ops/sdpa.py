"""Torch's attention with every derivative. Its fused kernels have only the first, and only in reverse mode."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import GraphExecGroup

from colofast.ops.backend import is_transformed
from colofast.ops.kernel_op import reference_gradients


def differentiable_sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """`F.scaled_dot_product_attention` of (batch, heads, length, dim)."""
    if is_transformed():
        return _unfused(q, k, v)
    out = F.scaled_dot_product_attention(q, k, v)
    if out.requires_grad and not torch.compiler.is_compiling():
        node: Any = out.grad_fn
        if node.name() == "SliceBackward0":  # a kernel's head dim was padded
            node = node.next_functions[0][0]
        if hasattr(type(node), "_saved_query"):
            node.register_hook(_differentiable_gradients)
    return out


def _unfused(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, scale=scale)


@functools.lru_cache(maxsize=1)
def _second_reading(backward_pass: int) -> GraphExecGroup:
    """A checkpoint hands each saved tensor over once in a pass, and then once more to each group."""
    return GraphExecGroup()


def _differentiable_gradients(found: Sequence[Tensor | None], grads: Sequence[Any]) -> tuple[Any, ...] | None:
    """Replaces what a fused kernel found, if this backward pass is itself being differentiated."""
    if not torch.is_grad_enabled() or grads[0] is None:
        return None
    node: Any = torch._C._current_autograd_node()
    with _second_reading(torch._C._current_graph_task_id()):
        saved = node._saved_query, node._saved_key, node._saved_value
    gradients = reference_gradients(functools.partial(_unfused, scale=node._saved_scale), saved, grads[:1])
    return tuple(None if old is None else gradients[index] for index, old in enumerate(found))

"""Our ops as a user of Liger-Kernel would write them, by the signatures of its release 0.8.7."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _functional() -> Any:
    return import_module("liger_kernel.transformers.functional")


def as_rival(function: Callable[..., Any] | None, device: torch.device) -> dict[str, Callable[..., Any]]:
    """{"liger": function} on a GPU where Liger imports, and otherwise nothing."""
    if function is None or device.type != "cuda":
        return {}
    try:
        _functional()
    except ImportError:
        return {}
    return {"liger": function}


def rms_norm(x: Tensor, weight: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
    # In place, its backward pass would overwrite the gradient that the next call is given again.
    normed, total = _functional().liger_fused_add_rms_norm(branch, x, weight, 1e-5, in_place=False)
    return total, normed


def add_layer_norm(x: Tensor, weight: Tensor, bias: Tensor, branch: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
    total = x + branch
    return total, _functional().liger_layer_norm(total + offset[:, None], weight, bias, 1e-5)


def group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return _functional().liger_group_norm(x, weight, bias, x.shape[1], groups, eps)


def rope(qkv: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Its Llama 4 kernel turns adjacent pairs, as ours does; `liger_rope` pairs the two halves of a head."""
    rotate = import_module("liger_kernel.transformers.llama4_rope").liger_llama4_text_rotary_pos_emb
    q, k, v = qkv.unbind(2)
    q, k = rotate(q, k, torch.view_as_complex(table))
    return q, k, v


def swiglu_mlp(x: Tensor, w1: Tensor, w3: Tensor, w2: Tensor) -> Tensor:
    return F.linear(_functional().liger_swiglu(F.linear(x, w1), F.linear(x, w3)), w2)


def geglu_mlp(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    """Its GELU is the tanh one, which is within half precision of the exact one. Two products spare it two copies."""
    value, gate = (F.linear(x, weight, bias) for weight, bias in zip(w1.chunk(2), b1.chunk(2), strict=True))
    return F.linear(_functional().liger_geglu(gate, value), w2, b2)


def linear_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return _functional().liger_fused_linear_cross_entropy(x, weight, targets)

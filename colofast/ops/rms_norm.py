"""The step between two branches of a Llama block."""

import torch
import torch.nn.functional as F
from torch import Tensor

from colofast.ops.backend import compute_dtype


def rms_norm_ref(
    x: Tensor, weight: Tensor, branch: Tensor | None = None, dropout: float = 0.0, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    if branch is not None:
        x = (x + (F.dropout(branch, dropout) if dropout else branch)).to(x.dtype)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    normed = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)
    return x, (normed * weight).to(compute_dtype(x))


def rms_norm(
    x: Tensor, weight: Tensor, branch: Tensor | None = None, dropout: float = 0.0, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """`residual = x + dropout(branch)` and `RMSNorm(residual) * weight`."""
    return rms_norm_ref(x, weight, branch, dropout, eps)

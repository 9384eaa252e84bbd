"""Llama's feed-forward branch."""

import torch.nn.functional as F
from torch import Tensor


def swiglu_mlp_ref(x: Tensor, w1: Tensor, w3: Tensor, w2: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(x, w1)) * F.linear(x, w3), w2)


def swiglu_mlp(x: Tensor, w1: Tensor, w3: Tensor, w2: Tensor) -> Tensor:
    """`w2(SiLU(w1 x) * w3 x)`."""
    return swiglu_mlp_ref(x, w1, w3, w2)

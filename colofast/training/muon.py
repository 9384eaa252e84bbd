"""Muon (Jordan et al., 2024): momentum whose singular values are evened out before it is applied."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from colofast.devices import half_dtype

MOMENTUM = 0.95
_ROUNDS = 5
_QUINTIC = (3.4445, -4.7750, 2.0315)  # the published weights of s, s³ and s⁵, which lift small values fastest
_ADAMW_RMS = 0.2  # of a usual AdamW update. Matching it lets one learning rate serve both optimisers.


def orthogonalised(matrix: Tensor) -> Tensor:
    """`matrix` with each singular value moved near 1, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:  # the Gram matrix of the shorter side is the smaller
        return orthogonalised(matrix.mT).mT
    # Most CPUs, and GPUs before sm_80, only emulate bf16 products, at a small fraction of fp32's speed.
    dtype = torch.bfloat16 if half_dtype(matrix.device) == torch.bfloat16 else torch.float32
    x = (matrix / matrix.norm().clamp_min(1e-7)).to(dtype)
    linear, cubic, quintic = _QUINTIC
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = x.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class Muon(torch.optim.Optimizer):
    """For matrices, with Nesterov momentum. `torch.optim.Muon` multiplies in bf16 on every device."""

    # A `GradScaler` then sets `found_inf` for each step, and does not read it back. Call its `unscale_` first.
    _step_supports_amp_scaling = True

    def __init__(self, matrices: Iterable[Tensor], lr: float | Tensor, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": torch.as_tensor(lr), "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        overflowed = self.found_inf > 0 if hasattr(self, "found_inf") else None
        for group in self.param_groups:
            rate = group["lr"] if overflowed is None else group["lr"].masked_fill(overflowed, 0)
            kept, length = 1 - rate * group["weight_decay"], rate * _ADAMW_RMS
            for weight in group["params"]:
                if weight.grad is not None:
                    direction = self._direction(weight, weight.grad, overflowed)
                    weight.mul_(kept).addcmul_(direction, length * math.sqrt(max(weight.shape)), value=-1)

    def _direction(self, weight: Tensor, gradient: Tensor, overflowed: Tensor | None) -> Tensor:
        """Its RMS is about 1 / sqrt(longer side)."""
        if not (state := self.state[weight]):
            state["momentum_buffer"] = torch.zeros_like(weight)
        average = state["momentum_buffer"]
        if overflowed is not None:
            gradient = torch.where(overflowed, average, gradient)  # which leaves the average as it is
        return orthogonalised(gradient.lerp(average.lerp_(gradient, 1 - MOMENTUM), MOMENTUM))

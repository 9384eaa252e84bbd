"""`modulated_norm` on a CPU, with the arguments and results of the Triton launchers. x is (groups, rows, width)."""

import torch
from torch import Tensor

from colofast.ops import native


def modulated_norm_fwd(
    x: Tensor,
    shift: Tensor,
    scale: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    eps: float,
    dtype: torch.dtype,
    code: Tensor | None,
    code_repeat: int,
) -> list[Tensor]:
    out, residual = torch.empty_like(x), None if branch is None and code is None else torch.empty_like(x)
    native.run("modulated_norm_forward", x, shift, scale, branch, gate, code, code_repeat, eps, into=[out, residual])
    return [out] if residual is None else [out, residual]


def modulated_norm_bwd(
    dout: Tensor,
    dresidual: Tensor | None,
    residual: Tensor,
    scale: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    eps: float,
) -> list[Tensor]:
    dx, dbranch = torch.empty_like(residual), None if branch is None else torch.empty_like(branch)
    sums = scale.new_empty((2 if branch is None else 3, *scale.shape))
    native.run("modulated_norm_backward", dout, dresidual, residual, scale, branch, gate, eps, into=[dx, sums, dbranch])
    return [dx, sums] if dbranch is None else [dx, sums, dbranch]

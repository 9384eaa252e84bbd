"""`group_norm_silu` on a CPU, with the arguments and results of the Triton launchers. Activations are (N, S, C)."""

from typing import Any

from torch import Tensor

from colofast.ops import native
from colofast.ops.backend import dense_rows


def per_sample(vector: Tensor | None, samples: int) -> Tensor | None:
    """(C,) or (N, C) as (N, C)."""
    return vector if vector is None or vector.ndim == 2 else vector.expand(samples, -1)


def channels_last(x: Tensor | None) -> Any:
    """An optional (N, S, C) with adjacent channels."""
    if x is None or x.stride(2) == 1 or x.stride(1) != 1:
        return dense_rows(x)
    y = x.new_empty(x.shape)
    native.run("transpose", x.transpose(1, 2), into=[y])
    return y


def statistics(
    x: Tensor, groups: int, eps: float, input_bias: Tensor | None = None, residual: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Each channel's centre and 1 / deviation as (N, 2, C), and the total if there is a residual."""
    samples, _, channels = shape = x.shape
    stats, total = x.new_empty((samples, 2, channels)), None if residual is None else x.new_empty(shape)
    native.run("group_statistics", x, per_sample(input_bias, samples), residual, groups, eps, into=[stats, total])
    return stats, total


def group_norm_silu_fwd(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    input_bias: Tensor | None,
    residual: Tensor | None,
    groups: int,
    eps: float,
    silu: bool,
) -> list[Tensor]:
    stats, total = statistics(x, groups, eps, input_bias, residual)
    y = x.new_empty(x.shape)
    native.run("group_norm_forward", x if total is None else total, stats, weight, bias, silu, into=[y])
    return [y, stats] if total is None else [y, stats, total]


def group_norm_silu_bwd(
    dy: Tensor,
    dtotal: Tensor | None,
    x: Tensor,
    stats: Tensor,
    weight: Tensor,
    bias: Tensor,
    groups: int,
    silu: bool,
    sum_dx: bool,
) -> list[Tensor]:
    dx, daffine = x.new_empty(x.shape), stats.new_empty(stats.shape)
    native.run("group_norm_backward", x, stats, weight, bias, groups, silu, dy, dtotal, into=[dx, daffine])
    return [dx, daffine.sum(0), dx.sum(1)] if sum_dx else [dx, daffine.sum(0)]

"""Attention on a CPU, through the C++ kernels. Tensors are (batch, sequence, position, head, dim)."""

from torch import Tensor

from colofast.ops import native
from colofast.ops.backend import dense_rows


def empty_results(q: Tensor) -> list[Tensor]:
    """The output, and the two values of each query's softmax that the backward pass needs."""
    batch, length, positions, heads, _ = shape = q.shape
    return [q.new_empty(shape), q.new_empty((batch, positions, heads, 2, length))]


def attention_fwd(q: Tensor, k: Tensor, v: Tensor, embed: Tensor | None, lam: Tensor | None) -> list[Tensor]:
    results = empty_results(q)
    native.run("attention_forward", *map(dense_rows, (q, k, v, embed)), lam, into=results)
    return results


def attention_bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    embed: Tensor | None,
    lam: Tensor | None,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    dembed: Tensor | None,
    out: Tensor,
    softmax: Tensor,
) -> Tensor | None:
    """Fills the gradients that it is given. Returns that of `lam` in parts, (parts, head, dim)."""
    dlam = None if lam is None else q.new_empty((q.shape[0], *q.shape[2:]))
    given = map(dense_rows, (q, k, v, embed, lam, out, softmax, dout))
    native.run("attention_backward", *given, into=[dq, dk, dv, dembed, dlam])
    return None if dlam is None else dlam.flatten(0, 1)

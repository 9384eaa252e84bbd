"""The attention kernels as custom ops with gradients. Tensors are (batch, sequence, position, head, dim).

`qkv` is a list of q, k and v, or of one tensor that packs them along the axis before the heads.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from colofast.ops import native
from colofast.ops.attention_reference import attention_ref
from colofast.ops.backend import HAS_TRITON, dense, dense_rows
from colofast.ops.kernel_op import kernel_op, needs_reference, reference_gradients

if HAS_TRITON:
    from colofast.kernels.add_embedding import add_embedding_bwd, add_embedding_fwd
    from colofast.kernels.timestream_attention import fits_one_tile, timestream_attention_bwd, timestream_attention_fwd
    from colofast.kernels.value_embed_attention import value_embed_attention_bwd, value_embed_attention_fwd

MAX_HEAD_DIM = 128


def _native_results(q: Tensor) -> list[Tensor]:
    """The output, and the two values of each query's softmax that the backward pass needs."""
    batch, length, positions, heads, _ = shape = q.shape
    return [q.new_empty(shape), q.new_empty((batch, positions, heads, 2, length))]


def _native_fwd(q: Tensor, k: Tensor, v: Tensor, embed: Tensor | None, lam: Tensor | None) -> list[Tensor]:
    results = _native_results(q)
    native.run("attention_forward", *map(dense_rows, (q, k, v, embed)), lam, into=results)
    return results


def _native_bwd(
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


def triton_attention_obstacle(q: Tensor) -> str | None:
    dim = q.shape[-1]
    if dim % 8 or not 0 < dim <= MAX_HEAD_DIM:
        return f"it takes head dims that are multiples of 8 up to {MAX_HEAD_DIM}, not {dim}"
    return None


def unpack(qkv: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = qkv[0].unbind(-3) if len(qkv) == 1 else qkv
    return q, k, v


def _present(*tensors: Tensor | None) -> list[Tensor]:
    return [x for x in tensors if x is not None]


@kernel_op("attention")
def _forward(
    q: Tensor, k: Tensor | None, v: Tensor | None, embed: Tensor | None, lam: Tensor | None, backend: str
) -> list[Tensor]:
    q, k, v = unpack(_present(q, k, v))
    if backend == "native":
        return _native_fwd(q, k, v, embed, dense(lam))
    if fits_one_tile(q):
        return [timestream_attention_fwd(q, k, v, embed, dense(lam))]
    return list(value_embed_attention_fwd(q, k, v, embed, dense(lam)))


@_forward.register_fake
def _(
    q: Tensor, k: Tensor | None, v: Tensor | None, embed: Tensor | None, lam: Tensor | None, backend: str
) -> list[Tensor]:
    q = unpack(_present(q, k, v))[0]
    if backend == "native":
        return _native_results(q)
    batch, length, positions, heads, _ = q.shape
    out = q.new_empty(q.shape)
    return [out] if fits_one_tile(q) else [out, q.new_empty((batch, positions, heads, length), dtype=torch.float32)]


@kernel_op("attention_backward")
def _backward(
    dout: Tensor, qkv: list[Tensor], embed: Tensor | None, lam: Tensor | None, results: list[Tensor], backend: str
) -> list[Tensor]:
    dqkv = [x.new_empty(x.shape) for x in qkv]
    dembed = None if embed is None else embed.new_empty(embed.shape)
    launcher: Any = _native_bwd
    if backend == "triton":
        launcher = value_embed_attention_bwd if results else timestream_attention_bwd
    dlam = launcher(dout, *unpack(qkv), embed, dense(lam), *unpack(dqkv), dembed, *results)
    return _present(*dqkv, dembed, None if lam is None else dlam.sum(0).to(lam.dtype))


@_backward.register_fake
def _(dout: Tensor, qkv: list[Tensor], embed: Tensor | None, lam: Tensor | None, *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in _present(*qkv, embed, lam)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    *tensors, ctx.backend = inputs
    # The one-tile kernel works its output out again; the others need it, and the row sums.
    ctx.save_for_backward(*tensors, *(output if len(output) > 1 else ()))
    ctx.mark_non_differentiable(*output[1:])


def _in_steps(q: Tensor, k: Tensor | None, v: Tensor | None, embed: Tensor | None, lam: Tensor | None) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):  # the fused ones have no second derivative
        return attention_ref(*unpack(_present(q, k, v)), embed, lam)


def _gradients(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    q, k, v, embed, lam, *results = ctx.saved_tensors
    if needs_reference(grads):
        return *reference_gradients(_in_steps, (q, k, v, embed, lam), grads[:1]), None
    found = iter(_backward(grads[0], _present(q, k, v), embed, lam, results, ctx.backend))
    return *(None if x is None else next(found) for x in (q, k, v, embed, lam)), None


_forward.register_autograd(_gradients, setup_context=_save)


def attend(qkv: list[Tensor], embed: Tensor | None, lam: Tensor | None, backend: str) -> Tensor:
    k, v = (None, None) if len(qkv) == 1 else qkv[1:]
    return _forward(qkv[0], k, v, embed, lam, backend)[0]


@kernel_op("add_embedding")
def add_embedding(v: Tensor, embed: Tensor, lam: Tensor) -> Tensor:
    return add_embedding_fwd(v, embed, lam.contiguous())


@add_embedding.register_fake
def _(v: Tensor, embed: Tensor, lam: Tensor) -> Tensor:
    return v.new_empty(v.shape)


@kernel_op("add_embedding_backward")
def _add_embedding_backward(dout: Tensor, embed: Tensor, lam: Tensor) -> tuple[Tensor, Tensor]:
    return add_embedding_bwd(dout, embed, lam.contiguous())


@_add_embedding_backward.register_fake
def _(dout: Tensor, embed: Tensor, lam: Tensor) -> tuple[Tensor, Tensor]:
    return embed.new_empty(embed.shape), lam.new_empty(lam.shape)


def _add_embedding_gradients(ctx: Any, dout: Tensor) -> tuple[Tensor, ...]:
    embed, lam = ctx.saved_tensors
    if needs_reference([dout]):
        return dout, dout * lam, (dout * embed).sum((0, 1, 2), dtype=torch.float32)
    return dout, *_add_embedding_backward(dout, embed, lam)


add_embedding.register_autograd(
    _add_embedding_gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1:])
)

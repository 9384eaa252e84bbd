"""flash-attn and xformers as back ends that a user may choose. Both take (sequences, length, heads, dim)."""

from collections.abc import Callable

import torch
from torch import Tensor

from colofast.ops.backend import capability

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def _refuse_second_derivative(grad: Tensor) -> None:
    if torch.is_grad_enabled():
        raise ValueError('flash-attn and xformers have no second derivative; use the "auto" back end')


def _once_differentiable(out: Tensor) -> Tensor:
    if out.requires_grad and not torch.compiler.is_compiling():
        out.register_hook(_refuse_second_derivative)
    return out


def _flash_attn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from flash_attn import flash_attn_func

    return _once_differentiable(flash_attn_func(q, k, v))


def _xformers(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from xformers.ops import memory_efficient_attention

    def aligned(x: Tensor) -> Tensor:  # its kernels want dense channels and 16-byte rows
        return x if x.stride(-1) == 1 and all(stride % 8 == 0 for stride in x.stride()[:-1]) else x.contiguous()

    return _once_differentiable(memory_efficient_attention(aligned(q), aligned(k), aligned(v)))


LIBRARIES: dict[str, Attention] = {"flash-attn": _flash_attn, "xformers": _xformers}


@torch.compiler.assume_constant_result
def import_obstacle(name: str) -> str | None:
    """Probes the function rather than the package: some xformers releases import with no attention in them."""
    try:
        if name == "flash-attn":
            from flash_attn import flash_attn_func  # noqa: F401
        else:
            from xformers.ops import memory_efficient_attention  # noqa: F401
    except (ImportError, OSError) as error:
        return f"its attention does not import ({error})"
    return None


def obstacle(name: str, q: Tensor) -> str | None:
    if missing := import_obstacle(name):
        return missing
    if not q.is_cuda:
        return f"it needs CUDA tensors, and got {q.device}"
    if q.dtype not in (torch.float16, torch.bfloat16) and (name, q.dtype) != ("xformers", torch.float32):
        return f"it does not take {q.dtype}"
    if (name == "flash-attn" or q.dtype == torch.bfloat16) and capability(q.device) < (8, 0):
        return "it needs a GPU of compute capability 8.0 or later"
    if q.shape[-1] % 8 or q.shape[-1] > 256:
        return f"it takes head dims that are multiples of 8 up to 256, not {q.shape[-1]}"
    return None

from functools import partial

import torch

from colofast.kernels.group_norm_silu import group_norm_silu_bwd, group_norm_silu_fwd
from colofast.kernels.residual_add import residual_add_fwd
from colofast.kernels.to_uint8_frames import to_uint8_frames_fwd
from tests.aot.harness import Case, meta

LARGE_KERNELS = ("moments", "fwd", "bwd_sums", "bwd_kernel")


def norm(pixels, channels, dtype, has_residual):
    x, vector = meta(4, pixels, channels, dtype=dtype), meta(channels, dtype=dtype)
    residual = x if has_residual else None
    _, stats, *_ = group_norm_silu_fwd(x, vector, vector, vector, residual, 32, 1e-6, True)
    group_norm_silu_bwd(x, residual, x, stats, vector, vector, 32, True, has_residual)


def neighbours(dtype):
    x = meta(4, 256, 320, 256, dtype=dtype)
    residual_add_fwd(x, x, meta(256, dtype=dtype))
    to_uint8_frames_fwd(meta(4, 3, 512, 640, dtype=dtype))


def cases(full):
    dtypes = [torch.float16, torch.bfloat16, torch.float32] if full else [torch.float16]
    shapes = [(327680, 128), (5120, 512), (1023, 320), (1, 2560)] if full else [(327680, 128)]
    for dtype in dtypes:
        yield Case(f"neighbours {dtype}", partial(neighbours, dtype), vector_loads=("residual_add",))
        for setting in [(*shape, dtype, residual) for shape in shapes for residual in (True, False)[: 1 + full]]:
            yield Case(str(setting), partial(norm, *setting), vector_loads=LARGE_KERNELS)

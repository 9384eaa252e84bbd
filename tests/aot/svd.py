"""The three ops of SVD's patch: add_layer_norm, blend and geglu_mlp."""

from functools import partial

import torch

from colofast.kernels.add_layer_norm import add_layer_norm_bwd, add_layer_norm_fwd
from colofast.kernels.blend import blend_bwd, blend_fwd
from colofast.kernels.geglu_mlp import geglu_bwd, geglu_fwd, geglu_linear_fwd
from tests.aot.harness import Case, meta


def transformer(width, dtype, everything, rows=1024):
    """With `everything`, each optional input is there and every weight trains."""
    x, vector, share = meta(32, rows, width, dtype=dtype), meta(width, dtype=dtype), meta(32, dtype=torch.float32)
    other, offset = (x, meta(32, width, dtype=dtype)) if everything else (None, None)
    add_layer_norm_fwd(x, vector, vector, other, offset, 1e-5)
    add_layer_norm_bwd(x, other, x, vector, offset, 1e-5, everything)
    blend_fwd(x, x, share, other, offset)
    blend_bwd(x, share, other, other, other, everything, everything)
    hidden = meta(32 * rows, 8 * width, dtype=dtype)
    geglu_bwd(hidden, geglu_fwd(hidden), everything)
    geglu_linear_fwd(x.flatten(0, 1), meta(8 * width, width, dtype=dtype), meta(8 * width, dtype=dtype))


def cases(full):
    for rows in (1, 75) if full else ():  # Triton specialises a 1, and multiples of 16
        yield Case(f"{rows} rows", partial(transformer, 640, torch.float16, True, rows), ("geglu_linear",))
    for dtype in (torch.float16, torch.bfloat16, torch.float32) if full else (torch.float16,):
        for width in (320, 640, 1280) if full else (320,):
            for everything in (True, False)[: 1 + full]:
                setting = width, dtype, everything
                yield Case(str(setting), partial(transformer, *setting), tensor_cores=("geglu_linear",))

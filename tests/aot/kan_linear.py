from functools import partial

import torch

from colofast.kernels.kan_linear import OUTPUT_CLASSES, kan_linear_bwd, kan_linear_fwd
from tests.aot.harness import Case, meta

ROWS = 16384
# Not pack and unpack: a grid size may leave the coefficients unaligned.
VECTOR_LOADS = ("fused", "expanded")


def run(width, dtype, order=3, grid_size=5, stored=None, precision="ieee", has_scaler=True):
    """`stored` is the dtype of x and the weights where autocast makes it differ from that of the products."""
    shapes = (ROWS, width), (width, width), (width, width, grid_size + order), (width, width)
    gradients = [meta(*shape, dtype=stored or dtype) for shape in shapes]
    tensors = gradients if has_scaler else [*gradients[:3], None]
    grid = meta(width, grid_size + 2 * order + 1, dtype=torch.float32)
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        y = kan_linear_fwd(*tensors, grid, order, dtype)
        kan_linear_bwd(y, *tensors, grid, order, gradients)
    finally:
        matmul.fp32_precision = before


def cases(full):
    settings = [{"width": 64, "dtype": torch.float16}, {"width": 1280, "dtype": torch.bfloat16}]
    if full:
        kinds = [
            {"dtype": torch.float16},
            {"dtype": torch.bfloat16, "order": 2, "grid_size": 20},
            {"dtype": torch.float16, "order": 1, "has_scaler": False},
            {"dtype": torch.bfloat16, "stored": torch.float32},
            {"dtype": torch.float32},
            {"dtype": torch.float32, "precision": "tf32"},
        ]
        settings = [{"width": width, **kind} for width in (16, *OUTPUT_CLASSES, 1280) for kind in kinds]
    # Triton turns a size of 1 into a constant, and a width off the tile leaves nothing aligned.
    odd = [{"width": width, "dtype": dtype} for width in (1, 37) for dtype in (torch.float16, torch.float32) if full]
    return [
        Case(str(setting), partial(run, **setting), ("fused",), setting not in odd and VECTOR_LOADS)
        for setting in settings + odd
    ]

import itertools
from functools import partial

import torch

from colofast.kernels.fp8 import to_fp8_fwd
from tests.aot.harness import Case, meta


def cases(full):
    every = itertools.product((128, 1024, 1152, 4096, 4608), (torch.float16, torch.bfloat16), (True, False))
    for width, dtype, gelu in every if full else [(4096, torch.float16, True)]:
        yield Case(
            f"{width}, {dtype}, gelu={gelu}", partial(to_fp8_fwd, meta(20480, width, dtype=dtype), gelu), oldest=89
        )

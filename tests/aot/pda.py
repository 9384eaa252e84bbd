from functools import partial

import torch

from colofast.kernels.pda import pda_bwd, pda_fwd
from tests.aot.harness import Case, meta


def run(frames, size, dtype, gamma_dtype):
    h, gamma = meta(frames, size, dtype=dtype), meta(dtype=gamma_dtype)
    _, stats = pda_fwd(h, h, gamma, 1e-5)
    pda_bwd(h, h, h, gamma, stats)


def cases(full):
    settings = [(32, 320 * 16 * 16, torch.float16, torch.float16)]
    if full:
        settings += [(50, 320 * 36 * 64, dtype, torch.float32) for dtype in (torch.bfloat16, torch.float32)]
    return [Case(str(setting), partial(run, *setting)) for setting in settings]

from functools import partial

import torch

from colofast.kernels.sat_mask import sat_apply, sat_scores
from tests.aot.harness import Case, meta


def run(shape, segment, dtype, released, masks):
    x = meta(*shape, dtype=dtype)
    sat_apply(x, sat_scores(x, segment, released), meta(1, dtype=torch.int64) if masks else None, segment, 0.3)


def cases(full):
    sizes = [((16, 1024, 768), 8)]
    dtypes = [torch.bfloat16]
    if full:
        sizes += [((1, 8, 1280), 8), ((4, 4095, 1024), 5), ((4, 1024, 768), 256), ((2, 1, 768), 1)]
        dtypes += [torch.float16, torch.float32]
    for setting in [(*size, dtype, released) for size in sizes for dtype in dtypes for released in (False, True)]:
        yield Case(f"mask {setting}", partial(run, *setting, True))
        if full:
            yield Case(f"rates {setting}", partial(run, *setting, False), vector_loads=("scores",))

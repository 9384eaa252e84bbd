import torch

from colofast.kernels.gelu_mlp import gelu_bwd
from tests.aot.harness import Case, meta


def cases(full):
    for dtype in (torch.bfloat16, torch.float16, torch.float32) if full else (torch.bfloat16,):
        hidden = meta(16384, 4096, dtype=dtype)
        yield Case(str(dtype), lambda hidden=hidden: gelu_bwd(hidden, hidden))

from functools import partial

import torch

from colofast.kernels.sample_tokens import sample_tokens_fwd
from tests.aot.harness import Case, meta


def run(vocab, table, guided, greedy, top_k, top_p):
    logits = meta(4, vocab, dtype=torch.float32)
    noise = None if greedy else meta(4, sum(table), dtype=torch.float32)
    sample_tokens_fwd(logits, logits if guided else None, noise, table, 2.0, 1.0, top_k, top_p)


def cases(full):
    settings = [(16384, (128, 128), True, False, 2000, 0.9)]
    if full:
        options = [(False, False, 2000, None), (False, False, None, None), (True, True, None, None)]
        settings += [(16384, (128, 128), *option) for option in options]
        settings += [(512, (16, 32), True, False, 20, 0.9), (10000, (128, 128), True, False, 20, 0.9)]
    return [Case(str(setting), partial(run, *setting)) for setting in settings]

from functools import partial

import torch

from colofast.kernels.sample_tokens import sample_tokens_fwd
from tests.aot.harness import Case, meta


def run(vocab, table, guided, greedy, holds):
    logits = meta(4, vocab, dtype=torch.float32)
    noise = None if greedy else meta(4, sum(table), dtype=torch.float32)
    held = meta(4, dtype=torch.float32) if holds else None
    sample_tokens_fwd(logits, logits if guided else None, noise, held, table, 2.0, 1.0, 20.0, 0.9)


def cases(full):
    settings = [(16384, (128, 128), True, False, True)]
    if full:
        options = [(False, False, True), (False, False, False), (True, True, True)]
        settings += [(16384, (128, 128), *option) for option in options]
        settings += [(512, (16, 32), True, False, True), (10000, (128, 128), True, False, True)]
    return [Case(str(setting), partial(run, *setting)) for setting in settings]

from functools import partial

import torch

from colofast.kernels.add_embedding import add_embedding_bwd, add_embedding_fwd
from colofast.kernels.timestream_attention import fits_one_tile, timestream_attention_bwd, timestream_attention_fwd
from colofast.kernels.value_embed_attention import value_embed_attention_bwd, value_embed_attention_fwd
from tests.aot.harness import Case, meta


def tensors(length, dim, dtype, has_embed):
    q, k, v = meta(2, length, 5, 3, 16, dim, dtype=dtype).unbind(3)
    dense = meta(*q.shape, dtype=dtype)
    return dense, (q, k, v, *((dense, meta(16, dim, dtype=dtype)) if has_embed else (None, None)))


def attention(*setting):
    dense, inputs = tensors(*setting)
    if fits_one_tile(dense):
        timestream_attention_fwd(*inputs)
        timestream_attention_bwd(dense, *inputs, *inputs[:4])
    else:
        value_embed_attention_bwd(dense, *inputs, *inputs[:4], *value_embed_attention_fwd(*inputs))


def add_embedding(dim):
    dense, (_, _, v, embed, lam) = tensors(1280, dim, torch.float16, True)
    add_embedding_fwd(v, embed, lam)
    add_embedding_bwd(dense, embed, lam)


def cases(full):
    settings = [(16, 72, torch.float16, True), (256, 64, torch.bfloat16, True)]
    if full:
        lengths = (4, 8, 16, 32, 64, 250, 1280)
        settings = [(n, dim, torch.float16, embed) for n in lengths for dim in (64, 72) for embed in (True, False)]
        settings += [(n, dim, torch.bfloat16, True) for n in (16, 32, 64, 250) for dim in (8, 32, 96, 128)]
        settings += [(n, dim, torch.float32, True) for n in (16, 32, 250) for dim in (32, 72, 128)]
    for setting in settings:
        yield Case(str(setting), partial(attention, *setting), tensor_cores=setting[2] != torch.float32)
    for dim in (64, 72) if full else (72,):
        yield Case(f"dim={dim}", partial(add_embedding, dim))

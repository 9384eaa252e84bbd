"""Generated calls of every op that has C++ kernels. Each maker takes a `random.Random`, and gives (op, inputs)."""

import random
from functools import partial

import torch

from colofast import ops


def size(rng, largest):
    """Small sizes are as likely as large ones, since that is where the edges of tiles meet."""
    return round(largest ** rng.random())


def tensor(rng, *shape, scale=1.0):
    """Normal values, now and then with their axes in another order in memory, with gaps, or off the alignment."""
    values = scale * torch.randn(shape)
    if rng.random() < 0.5:
        return values
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.5 else range(len(shape))
    strides, span = [0] * len(shape), rng.choice([1, 1, 1, 2])
    for axis in reversed(order):
        strides[axis], span = span, span * shape[axis] + rng.choice([0, 0, 3])
    offset = rng.randrange(3)
    length = offset + 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    return torch.full((length,), torch.nan).as_strided(shape, strides, offset).copy_(values)


def images(rng, samples, channels, *sides):
    if rng.random() < 0.5:
        return tensor(rng, samples, channels, *sides)
    return tensor(rng, samples, *sides, channels).movedim(-1, 1)


def maybe(rng, x):
    return x if rng.random() < 0.5 else None


def conv(rng, samples, groups, channels, sides, outputs, taps=(3, 3), upsample=False):
    def convolve(x, weight, bias, gamma, beta, residual):
        norm = (groups, gamma, beta, 1e-5) if groups else None
        return ops.fused_conv(x, weight, bias, norm=norm, residual=residual, upsample=upsample)

    return convolve, [
        images(rng, samples, channels, *sides),
        images(rng, outputs, channels, *taps).div_((channels * taps[0] * taps[1]) ** 0.5),
        maybe(rng, tensor(rng, *rng.choice([(outputs,), (samples, outputs)]))),
        *(tensor(rng, channels) if groups else None for _ in range(2)),
        maybe(rng, images(rng, samples, outputs, *(side * (1 + upsample) for side in sides))),
    ]


def any_conv(rng):
    taps, groups = rng.choice([(3, 3), (3, 3), (3, 1), (1, 1)]), rng.choice([0, 0, 1, 3])
    channels = groups * (3 + size(rng, 50)) if groups else size(rng, 150)  # a norm of two values has no slope
    sides, upsample = (size(rng, 30), size(rng, 30)), taps == (3, 3) and rng.random() < 0.4
    return conv(rng, size(rng, 3), groups, channels, sides, size(rng, 150), taps, upsample)


def linear(rng):
    inputs, outputs = size(rng, 600), size(rng, 200)
    x, weight = tensor(rng, size(rng, 3), size(rng, 200), inputs), tensor(rng, outputs, inputs, scale=inputs**-0.5)
    return ops.linear, [x, weight, maybe(rng, tensor(rng, outputs))]


def attention(rng, lead, heads, dim):
    name = "timestream_attention" if len(lead) == 3 else "value_embed_attention"
    embed = maybe(rng, tensor(rng, *lead, heads, dim))
    lam = None if embed is None else maybe(rng, tensor(rng, *rng.choice([(heads, dim), (dim,), (heads, 1)])))
    if rng.random() < 0.5:
        return getattr(ops, f"{name}_packed"), [tensor(rng, *lead, 3, heads, dim), embed, lam]
    return getattr(ops, name), [*(tensor(rng, *lead, heads, dim) for _ in "qkv"), embed, lam]


def across_frames(rng):
    return attention(rng, (size(rng, 3), size(rng, 110), size(rng, 12)), size(rng, 4), size(rng, 140))


def across_tokens(rng):
    return attention(rng, (size(rng, 3), size(rng, 700)), size(rng, 3), size(rng, 80))


def group_norm(rng, samples=None, groups=None, width=None, sides=None):
    samples, groups = samples or size(rng, 3), groups or size(rng, 8)
    channels, silu = groups * (width or size(rng, 20)), rng.random() < 0.7
    sides = sides or [3 + size(rng, 20) for _ in range(rng.randint(1, 3))]

    def op(x, weight, bias, input_bias, residual):
        return ops.group_norm_silu(x, groups, weight, bias, input_bias=input_bias, residual=residual, silu=silu)

    x, residual = (images(rng, samples, channels, *sides) for _ in range(2))
    input_bias = maybe(rng, tensor(rng, *rng.choice([(channels,), (samples, channels)])))
    return op, [x, tensor(rng, channels), tensor(rng, channels), input_bias, maybe(rng, residual)]


def modulated_norm(rng, shape=None):
    shape = shape or (size(rng, 3), size(rng, 4), size(rng, 90), 3 + size(rng, 200))
    shared = rng.randint(1, 3)
    shift, scale, gate = (tensor(rng, *shape[:shared], *[1] * (3 - shared), shape[3]) for _ in range(3))
    branch = maybe(rng, tensor(rng, *shape))

    def op(x, shift, scale, branch, gate, code):
        return ops.modulated_norm(x, shift, scale, branch, gate, code=code)

    code = maybe(rng, tensor(rng, *shape[2:]))
    return op, [tensor(rng, *shape), shift, scale, branch, None if branch is None else gate, code]


def sat_mask(rng, shape=None):
    settings = {"segment": 1 + size(rng, 12), "p_max": rng.random(), "rule": rng.choice(["paper", "released"])}

    def op(x):
        return ops.sat_mask(x, **settings, generator=torch.Generator().manual_seed(0))

    return op, [tensor(rng, *(shape or (size(rng, 4), 13 + size(rng, 100), size(rng, 100))))]


def kan(rng, rows=None, inputs=None, outputs=None):
    inputs, outputs, order = inputs or size(rng, 70), outputs or size(rng, 150), rng.randint(1, 3)
    edges = partial(tensor, rng, outputs, inputs)
    weights = edges(scale=inputs**-0.5), edges(order + size(rng, 30)), maybe(rng, edges(scale=inputs**-0.5))
    return partial(ops.kan_linear, spline_order=order), [
        tensor(rng, rows or size(rng, 70), inputs, scale=1.2),
        *weights,
    ]


MAKERS = [any_conv, linear, across_frames, across_tokens, group_norm, modulated_norm, sat_mask, kan]

# Large enough to be shared between threads, and to pass each kernel's largest block.
LARGE = {
    "conv-packed-ahead": lambda rng: conv(rng, 2, 2, 20, (45, 50), 70),
    "conv-few-tiles": lambda rng: conv(rng, 1, 0, 140, (9, 7), 135),
    "conv-deep": lambda rng: conv(rng, 1, 0, 530, (57, 54), 5),
    "conv-upsampled": lambda rng: conv(rng, 1, 3, 21, (41, 39), 19, upsample=True),
    "conv-over-frames": lambda rng: conv(rng, 1, 2, 34, (7, 300), 40, (3, 1)),
    "conv-over-two-frames": lambda rng: conv(rng, 2, 2, 34, (2, 300), 40, (3, 1)),
    "conv-pointwise": lambda rng: conv(rng, 1, 2, 530, (30, 31), 70, (1, 1)),
    "frames": lambda rng: attention(rng, (2, 17, 45), 3, 72),
    "tokens": lambda rng: attention(rng, (1, 600), 1, 24),
    "group_norm": lambda rng: group_norm(rng, 2, 4, 9, (60, 51)),
    "modulated_norm": lambda rng: modulated_norm(rng, (2, 3, 150, 200)),
    "sat_mask": lambda rng: sat_mask(rng, (3, 301, 200)),
    "kan": lambda rng: kan(rng, 530, 35, 330),
    "kan-few-rows": lambda rng: kan(rng, 3, 300, 250),
}


def generated(maker, seed):
    torch.manual_seed(seed)
    return maker(random.Random(seed))

"""What the tests of cached decoding share."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

import colofast
from colofast.kernels import tables
from colofast.models.endogen.model import EndoGen
from colofast.models.endogen.transformer import rope_table
from colofast.ops.decode_layer import LayerWeights, decode_layer_, decode_logits
from colofast.specs.endogen import EndoGenConfig

ROUTES = {"matvec": 0, "tensor_cores": 1, "cublas": 2}


@contextmanager
def on_kernels(route=None, **configs):
    """Forces the Triton back end, with these configurations as if the tuner had chosen them for every input."""
    if route is not None:
        configs["decode_route"] = {"route": ROUTES[route]}
    table = {name: SimpleNamespace(get=lambda key, default, config=config: config) for name, config in configs.items()}
    with colofast.backend("triton"), mock.patch.object(tables, "config_table", lambda _: table):
        yield


def random_gpt(device="cpu", **changes):
    fields = {"depth": 2, "width": 32, "heads": 2, "vocab_size": 50, "grid_size": 3, "frames": 1}
    model = EndoGen(EndoGenConfig(**fields | {"attributes": {"finding": ("a", "b", "c")}} | changes))
    for weight in model.parameters():
        weight.data.normal_(1 if weight.ndim == 1 else 0, 0.2 if weight.ndim == 1 else weight.shape[1] ** -0.5)
    return model.to(device).eval()


def layer_inputs(rows, heads, dim, hidden, position, device, dtype, capacity=49, vocab=301):
    """x, a cache that is NaN from `position` on, the output matrix and a layer's weights."""
    width = heads * dim
    shapes = [(width,), (3 * width, width), (width, width), (width,), (hidden, width), (hidden, width), (width, hidden)]
    head, *weights = (
        torch.randn(shape) * shape[1] ** -0.5 if len(shape) == 2 else 1 + 0.3 * torch.randn(shape)
        for shape in [(vocab, width), *shapes]
    )
    cache = torch.randn(2, rows, heads, capacity, dim)
    cache[:, :, :, position:] = torch.nan
    return [tensor.to(device, dtype) for tensor in (torch.randn(rows, width), cache, head, *weights)]


def layer_outputs(inputs, position, dtype=None):
    """The layer's output, the logits of that, and the cache. `inputs` stay as they are."""
    x, cache, head, *weights = (tensor.to(dtype or tensor.dtype, copy=True) for tensor in inputs)
    decode_layer_(x, LayerWeights(*weights), rope_table(32, cache.shape[4]).to(x.device), cache, position, 1e-5)
    return x, decode_logits(x, weights[0], head, 1e-5), cache

"""EndoGen's generation: one token at a time over a static KV cache, replayed from one CUDA graph on a GPU."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from colofast.models.endogen.transformer import Transformer
from colofast.nn.guards import is_plain
from colofast.ops.decode_layer import LayerWeights, Position, cached_attention, decode_layer_, decode_logits
from colofast.ops.sample_tokens import TokenSampling, noise_size, race_noise_, sample_tokens
from colofast.sampling import Generators, GraphCache, draw_noise
from colofast.sampling.noise import send

Progress = Callable[[int], object]  # told how many tokens of each clip are done
LONGEST_RUN = 16  # tokens in one graph, and between two reports of progress
RUNS_AHEAD = 2  # queued on a GPU beyond the one whose progress is awaited


def _is_stock(module: nn.Module) -> bool:
    """Whether the weights say all that `module` computes: it has no adapter, hook or quantised layer."""
    return all(
        is_plain(part, type(part) if type(part).__module__ == Transformer.__module__ else nn.Linear)
        and all(type(weight) is nn.Parameter for weight in part.parameters(recurse=False))
        and getattr(part, "bias", None) is None
        for part in module.modules()
    )


def _layer_weights(layer: Any) -> LayerWeights:
    attention, mlp = layer.attention, layer.feed_forward
    parts = layer.attention_norm, attention.wqkv, attention.wo, layer.ffn_norm, mlp.w1, mlp.w3, mlp.w2
    return LayerWeights(*(part.weight for part in parts))


def empty_cache(model: Transformer, rows: int) -> Tensor:
    config = model.config
    return model.norm.weight.new_empty((config.depth, 2, rows, config.heads, config.tokens, config.head_dim))


class Decoder(nn.Module):
    """A run of decoding steps. It writes only the cache entries of its own positions, so it can safely be repeated.

    With guidance, the rows are the clips and then their unconditional twins.
    """

    cache: Tensor
    last_logits: Tensor

    def __init__(self, model: Transformer, sampling: TokenSampling, cache: Tensor, last_logits: Tensor) -> None:
        super().__init__()
        self.model, self.sampling = model, sampling
        # As buffers, they are among the addresses that a graph is checked against.
        self.register_buffer("cache", cache)
        self.register_buffer("last_logits", last_logits)
        weights = [_layer_weights(layer) if _is_stock(layer) else None for layer in model.layers]
        self._layers: list[Any] = list(zip(model.layers, weights, cache, strict=True))
        stock_head = _is_stock(model.norm) and _is_stock(model.output)
        self._head = (model.norm.weight, model.output.weight) if stock_head else None
        self._rope, self._eps = model.rope, model.config.norm_eps

    def logits(self, x: Tensor, position: Position) -> Tensor:
        """What follows the embeddings `x` (rows, width), which stand at `position`. Overwrites `x`."""
        model, rope, eps = self.model, self._rope, self._eps
        for layer, weights, cache in self._layers:
            if weights is not None:
                decode_layer_(x, weights, rope, cache, position, eps, settled=True)
            else:
                qkv = layer.attention.wqkv(layer.attention_norm(x)[1])
                x += layer.attention.wo(cached_attention(qkv, rope, cache, position))
                x += layer.feed_forward(layer.ffn_norm(x)[1])
        if self._head is not None:
            return decode_logits(x, *self._head, eps, settled=True)
        return model.output(model.norm(x)[1])

    def embed(self, tokens: Tensor) -> Tensor:
        return self.model.tok_embeddings(tokens if self.sampling.guidance_scale == 1 else tokens.repeat(2))

    def forward(
        self, first: Tensor, positions: Sequence[int] | Tensor, noise: Tensor, held: Tensor | None = None
    ) -> Tensor:
        """Tokens (clips, steps), from the embeddings at the first position and `noise` (clips, steps, numbers).

        A graph is given the sampling's numbers in `held`. Guidance and greed show in the shapes, so they get their own.
        """
        tokens: list[Tensor] = []
        clips = len(noise)
        for position, own_noise in zip(positions, noise.unbind(1), strict=True):
            logits = self.logits(self.embed(tokens[-1]) if tokens else first.clone(), position)
            null = logits[clips:] if len(logits) > clips else None
            tokens.append(sample_tokens(logits[:clips], own_noise, self.sampling, null, held))
        self.last_logits.copy_(logits)
        return torch.stack(tokens, 1)


@dataclass
class _Workspace:
    """What a graph needs to outlive one call."""

    key: tuple[Any, ...]
    cache: Tensor
    last_logits: Tensor
    graphs: GraphCache = field(default_factory=GraphCache)


_idle: WeakKeyDictionary[Transformer, _Workspace] = WeakKeyDictionary()


def release(model: Transformer) -> None:
    _idle.pop(model, None)


def _take_workspace(model: Transformer, rows: int) -> _Workspace:
    """A call owns its workspace, so that another thread's, or one made from a callback, cannot share the cache."""
    key = model.config, rows, model.norm.weight.dtype, model.norm.weight.device
    workspace = _idle.pop(model, None)
    if workspace is not None and workspace.key == key:
        return workspace
    del workspace  # before its successor is allocated
    cache = empty_cache(model, rows)
    return _Workspace(key, cache, cache.new_empty((rows, model.config.vocab_size), dtype=torch.float32))


@torch.inference_mode()
def _runs(decoder: Decoder, run: Callable[..., Tensor], x: Tensor, noise: Tensor) -> Iterator[Tensor]:
    """Runs of equal length, so that one graph serves them all."""
    length = noise.shape[1]
    steps = max(count for count in range(1, LONGEST_RUN + 1) if length % count == 0)
    positions: Sequence[int] | Tensor = range(length)
    held = None
    if run is not decoder:  # what changes between replays must be in tensors
        positions = torch.arange(length, device=x.device)
        numbers = decoder.sampling.numbers(decoder.model.config.vocab_size)
        held = send(torch.tensor(numbers, dtype=torch.float32, device="cpu"), x.device)
    for start in range(0, length, steps):
        tokens = run(x, positions[start : start + steps], noise[:, start : start + steps], held)
        yield tokens
        x = decoder.embed(tokens[:, -1])


def _when_done(runs: Iterator[Tensor], device: torch.device) -> Iterator[Tensor]:
    """Each run once the GPU has finished it. Later runs are queued meanwhile, so the GPU never waits for the host."""
    queued: deque[tuple[Tensor, torch.cuda.Event]] = deque()
    for tokens in runs:
        queued.append((tokens, torch.cuda.current_stream(device).record_event()))
        if len(queued) > RUNS_AHEAD:
            queued[0][1].synchronize()
            yield queued.popleft()[0]
    for tokens, event in queued:
        event.synchronize()
        yield tokens


def generate(
    model: Transformer, labels: Tensor, sampling: TokenSampling, generator: Generators, progress: Progress | None
) -> Tensor:
    """Tokens (clips, grid_size²) for checked `labels` (clips, attributes)."""
    config, device, clips = model.config, labels.device, len(labels)
    if clips == 0:
        return labels.new_empty((0, config.tokens))
    # Inference tensors could not be written to by a later call from outside inference mode.
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        numbers = 0 if sampling.greedy else noise_size(config.vocab_size)
        noise = race_noise_(draw_noise((clips, config.tokens, numbers), generator, device, torch.rand))
        if sampling.guidance_scale != 1:
            labels = torch.cat([labels, model.checked_labels(None, clips)])
        workspace = _take_workspace(model, len(labels))
        decoder = Decoder(model, sampling, workspace.cache, workspace.last_logits)
        run = workspace.graphs.bind(decoder)
        runs = _runs(decoder, run, model.cls_embedding(labels), noise)

        done: list[Tensor] = []
        for tokens in _when_done(runs, device) if device.type == "cuda" else runs:
            done.append(tokens)
            if progress is not None:
                progress(len(done) * tokens.shape[1])
        # A NaN anywhere in the cache reaches the last step.
        if not workspace.last_logits.amax(1).isfinite().all():
            raise ValueError(
                f"the model's logits are not finite in {workspace.cache.dtype}; if its weights are sound, "
                "run it in bfloat16 or float32"
            )
    if run is not decoder:
        _idle[model] = workspace
    return torch.cat(done, 1)

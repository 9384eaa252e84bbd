"""EndoGen's tokens for one clip and for 64, with random weights."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.registry import Providers, Scale, Workload
from bench.rivals.endogen_decoder import compiled_decoder, eager_decoder
from colofast.models.endogen.model import EndoGen
from colofast.specs.endogen import EndoGenConfig
from colofast.tuning.inputs import random_gpt

# scale -> preset, grid size, vocabulary and top-k, for `endogen_b1` and for `endogen_b64`
SETTINGS: dict[Scale, list[tuple[str, int, int, int]]] = {
    "gpu": [("B", 32, 16384, 2000)] * 2,
    "cpu": [("B", 4, 16384, 2000), ("tiny", 8, 16384, 2000)],
    "small": [("tiny", 2, 200, 20)] * 2,
}
TOP_K_SLACK = 1.1  # rounding moves tokens across the cut


@torch.no_grad()
def share_outside_top_k(model: EndoGen, labels: Tensor, top_k: int, outputs: Sequence[Tensor]) -> float:
    """Two decoders' draws part at the first rounding, so each is judged on its own tokens, by an fp32 forward pass."""
    exact, outside = copy.deepcopy(model).float(), []
    for tokens, own_labels in zip(outputs[0].split(4), labels.split(4), strict=True):
        logits = exact(tokens[:, :-1], own_labels)
        outside.append((logits > logits.gather(2, tokens[..., None])).sum(2) >= TOP_K_SLACK * top_k)
    return torch.cat(outside).float().mean().item()


def build(clips: int, setting: tuple[str, int, int, int], dtype: torch.dtype, device: torch.device) -> Providers:
    model, top_k = random_gpt(*setting[:3], dtype, device), setting[3]
    labels = torch.randint(8, (clips, 1), device=device)
    providers: dict[str, Any] = {
        "judge": lambda: partial(share_outside_top_k, model, labels, top_k),
        "colofast": lambda: partial(model.generate, labels, top_k=top_k),
        "eager": partial(eager_decoder, model, labels, top_k),
        "compiled": partial(compiled_decoder, model, labels, top_k),
    }
    if device.type == "cuda":
        providers["compiled-attention"] = partial(compiled_decoder, model, labels, top_k, own_attention=True)
    return providers


def workloads(scale: Scale) -> Iterator[Workload]:
    dtype = torch.bfloat16 if scale == "gpu" else torch.float32
    for clips, setting in zip((1, 64), SETTINGS[scale], strict=True):
        preset, grid_size, vocab, top_k = setting
        config, tokens = EndoGenConfig.preset(preset), grid_size**2
        # Each step reads every matrix and the live cache.
        weights = config.width * (config.depth * (4 * config.width + 3 * config.hidden) + vocab)
        cache = clips * config.depth * config.width * (tokens + 1)
        yield Workload(
            f"endogen_b{clips}",
            f"preset={preset} B={clips} tokens={tokens} top_k={top_k} guidance=1",
            dtype,
            "sample",
            partial(build, clips, setting, dtype),
            flops=2 * tokens * (clips * weights + cache),
            bytes=tokens * (weights + cache) * dtype.itemsize,
            graph=False,
            headline=True,
            tolerance=1e-2,
        )

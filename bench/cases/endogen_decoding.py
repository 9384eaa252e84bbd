"""EndoGen's tokens for one clip and for 64, with random weights; and the sweeps that choose how a step is run."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.registry import Call, Providers, Scale, Sweep, Workload, grid
from bench.rivals.endogen_decoder import compiled_decoder, eager_decoder
from colofast.models.endogen.decoding import Decoder, empty_cache
from colofast.models.endogen.model import EndoGen
from colofast.ops.sample_tokens import TokenSampling, noise_size, race_noise_, sample_tokens
from colofast.specs.endogen import EndoGenConfig

# scale -> preset, grid size, vocabulary and top-k, for `endogen_b1` and for `endogen_b64`
SETTINGS: dict[Scale, list[tuple[str, int, int, int]]] = {
    "gpu": [("B", 32, 16384, 2000)] * 2,
    "cpu": [("B", 4, 16384, 2000), ("tiny", 8, 16384, 2000)],
    "small": [("tiny", 2, 200, 20)] * 2,
}
TOP_K_SLACK = 1.1  # rounding moves tokens across the cut


def random_gpt(preset: str, grid_size: int, vocab_size: int, dtype: torch.dtype, device: torch.device) -> EndoGen:
    config = EndoGenConfig.preset(preset, grid_size=grid_size, vocab_size=vocab_size, attributes={"label": "01234567"})
    with device:
        model = EndoGen(config)
    torch.nn.init.normal_(model.output.weight, std=config.width**-0.5)
    return model.to(dtype).eval()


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


def step_call(rows: int, device: torch.device, preset: str = "B", dtype: torch.dtype = torch.bfloat16) -> Call:
    """The logits of one step, halfway through a clip. The weights are several times L2, so they are cold."""
    model = random_gpt(preset, 32, 16384, dtype, device)
    decoder = Decoder(model, TokenSampling(), empty_cache(model, rows).normal_(), torch.empty(0))
    x = torch.randn(rows, model.config.width, dtype=dtype, device=device)
    position = torch.tensor(512, device=device)
    return torch.no_grad()(lambda: decoder.logits(x.clone(), position))


def sampler_call(device: torch.device) -> Call:
    logits, noise = torch.randn(1, 16384, device=device), race_noise_(torch.rand(1, noise_size(16384), device=device))
    return lambda: sample_tokens(logits, noise, TokenSampling())


def sweeps() -> Iterator[Sweep]:
    for rows in 1, 2, 4, 8, 16, 32, 64, 128, 256:
        yield Sweep("decode_route", partial(step_call, rows), grid(route=[0, 1, 2] if rows <= 8 else [1, 2]))
    for rows in 1, 2, 4, 16, 64, 128:
        yield Sweep("decode_overlap", partial(step_call, rows), grid(overlap=[0, 1]))
    for rows in 1, 2:
        tiles = grid(SPLITS=[8 // rows, 11 // rows, 16 // rows], BLOCK_T=[64, 128], num_warps=[4, 8])
        yield Sweep("decode_attention", partial(step_call, rows), tiles)
    yield Sweep("decode_attention", partial(step_call, 64), grid(BLOCK_T=[16, 32, 64], num_warps=[2, 4], maxnreg=[128]))
    for product in "qkv", "wo", "swiglu", "w2", "logits":
        yield Sweep(f"decode_{product}", partial(step_call, 1), grid(BLOCK_N=[2, 4, 8, 16]))
        yield Sweep(f"decode_{product}", partial(step_call, 64), grid(BLOCK_R=[32, 64], BLOCK_N=[16, 32, 64]))
    yield Sweep("sample_tokens", sampler_call, grid(num_warps=[8, 16, 32]))

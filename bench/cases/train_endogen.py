"""One training step of EndoGen with random weights: SAT, dropout, the loss, its gradients and AdamW."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.cases.endogen_decoding import random_gpt
from bench.registry import Providers, Scale, Workload
from bench.rivals.colodiff import graphed
from bench.rivals.endogen import PlainEndoGenLoss
from colofast.models import EndoGen, EndoGenConfig
from colofast.training.endogen.train import NextTokenLoss
from colofast.tuning.calls import Call

Setting = tuple[str, int, int, int]  # preset, grid size, vocabulary, clips
SETTINGS: dict[Scale, Setting] = {
    "gpu": ("B", 32, 16384, 32),
    "cpu": ("tiny", 16, 16384, 4),
    "small": ("tiny", 4, 200, 2),
}


def training(provider: str, initial: EndoGen, dtype: torch.dtype, tokens: Tensor, labels: Tensor) -> Call:
    """Providers draw different masks, so the result that is checked comes from one pass without them."""
    model = copy.deepcopy(initial)
    network = NextTokenLoss(model) if provider == "colofast" else PlainEndoGenLoss(model, provider == "compiled")
    in_graph = provider == "compiled" and tokens.is_cuda
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, (0.9, 0.95), fused=True, capturable=in_graph)

    def step() -> list[Any]:
        optimizer.zero_grad()
        with torch.autocast(tokens.device.type, dtype, enabled=dtype != torch.float32, cache_enabled=not in_graph):
            loss = network(tokens, labels)
        loss.backward()
        optimizer.step()
        return [loss.detach(), model.tok_embeddings.weight.grad]  # this gradient has passed through every block

    timed = graphed(step) if in_graph else step
    network.eval()

    def call() -> list[Any]:
        if network.training:
            return timed()
        checked = step()
        network.train()
        timed()  # compiles, so that no later call does
        return checked

    return call


def build(setting: Setting, dtype: torch.dtype, device: torch.device) -> Providers:
    preset, grid_size, vocab, clips = setting
    model = random_gpt(preset, grid_size, vocab, torch.float32, device)
    batch = torch.randint(vocab, (clips, grid_size**2), device=device), torch.randint(8, (clips, 1), device=device)
    return {name: partial(training, name, model, dtype, *batch) for name in ("colofast", "eager", "compiled")}


def workloads(scale: Scale) -> Iterator[Workload]:
    preset, grid_size, vocab, clips = setting = SETTINGS[scale]
    config, tokens = EndoGenConfig.preset(preset), grid_size**2
    dtype = torch.bfloat16 if scale == "gpu" else torch.float32
    # Multiplications for each token: the matrices, and causal attention over half of the clip.
    products = config.width * (config.depth * (4 * config.width + 3 * config.hidden + tokens) + vocab)
    yield Workload(
        "train_endogen",
        f"preset={preset} B={clips} tokens={tokens} vocab={vocab}",
        dtype,
        "train",
        partial(build, setting, dtype),
        flops=6 * clips * tokens * products,
        graph=False,
        headline=True,
    )

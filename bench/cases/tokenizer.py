"""The VQ tokenizer on a CPU, each way, with random weights."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from bench.registry import Providers, Scale, Workload
from bench.rivals.compiling import compiler_arguments
from bench.rivals.tokenizer import plain_decode, plain_encode
from bench.rivals.weights import sharing_weights
from colofast.models.codec import with_channels_last
from colofast.models.tokenizer.model import VQTokenizer
from colofast.specs.tokenizer import VQTokenizerConfig
from colofast.tuning.calls import Call, op_call

SETTINGS: dict[Scale, tuple[str, int, int]] = {"cpu": ("VQ-16", 2, 256), "small": ("tiny", 2, 32)}  # preset, F, side
# Rounding may settle a near tie the other way. This lets 2% of the tokens differ; unrelated tokens are 0.7 apart.
TOKEN_TOLERANCE = 0.1


def coding(provider: str, encodes: bool, plain: VQTokenizer, given: Tensor) -> Call:
    model = sharing_weights(plain)
    if provider != "eager":
        with_channels_last(model)
    if provider == "colofast":
        return partial(model.encode if encodes else model.decode, given)
    rival = plain_encode if encodes else plain_decode
    return op_call(
        partial(torch.compile(rival, **compiler_arguments()) if provider == "compiled" else rival, model),
        [given],
        "forward",
    )


def build(preset: str, frames: int, side: int, encodes: bool, device: torch.device) -> Providers:
    config = VQTokenizerConfig.preset(preset)
    model = VQTokenizer(config).to(device).eval().requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):  # many start at zero
            layer.reset_parameters()
    grid = (side // config.downscale,) * 2
    given = 2 * torch.rand(frames, 3, side, side) - 1 if encodes else torch.randint(config.vocab_size, (frames, *grid))
    return {name: partial(coding, name, encodes, model, given.to(device)) for name in ("colofast", "eager", "compiled")}


def workloads(scale: Scale) -> Iterator[Workload]:
    if scale not in SETTINGS:
        return
    preset, frames, side = SETTINGS[scale]
    for case, encodes in ("tokenizer_decode", False), ("tokenizer_encode", True):
        yield Workload(
            case,
            f"preset={preset} size={side}x{side} F={frames}",
            torch.float32,
            "forward",
            partial(build, preset, frames, side, encodes),
            graph=False,
            headline=True,
            tolerance=TOKEN_TOLERANCE if encodes else None,
        )

"""Stable Diffusion's autoencoder, patched, beside diffusers eager and compiled. A CPU measures it both ways."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import colofast
from bench.registry import Providers, Scale, Workload, in_a_graph_and_not
from bench.rivals.autoencoder import DECODER_FLOPS_PER_PIXEL, random_vae
from bench.rivals.compiling import compiler_arguments
from bench.rivals.nnpack import use_nnpack
from bench.rivals.weights import sharing_weights
from colofast.models.codec import laid_out_for_its_device
from colofast.tuning.calls import Call


class Size(NamedTuple):
    name: str
    frames: int
    height: int
    width: int
    nnpack: bool = False  # whether it is among the rivals


SIZES: dict[Scale, list[Size]] = {
    "gpu": [Size("640x512", 16, 512, 640)],
    "cpu": [Size("640x512", 1, 512, 640), Size("256", 1, 256, 256, nnpack=True), Size("64", 1, 64, 64)],
    "small": [Size("640x512", 2, 32, 40, nnpack=True)],
}
CHUNK = 8  # frames at a time, by every provider


def coding(provider: str, encodes: bool, plain: Any, given: Tensor) -> Call:
    vae = sharing_weights(plain)
    if provider == "colofast":
        colofast.patch(laid_out_for_its_device(vae))
    if provider == "compiled":  # in eager mode channels-last is slower, for want of a GroupNorm kernel
        vae.to(memory_format=torch.channels_last)
        (vae.encoder if encodes else vae.decoder).compile(**compiler_arguments())
    if provider == "nnpack":
        use_nnpack(vae)

    def code(chunk: Tensor) -> Tensor:
        return vae.encode(chunk).latent_dist.parameters if encodes else vae.decode(chunk).sample

    return torch.no_grad()(lambda: [code(chunk) for chunk in given.split(CHUNK)])


def build(size: Size, encodes: bool, small: bool, dtype: torch.dtype, device: torch.device) -> Providers:
    frame = (3, size.height, size.width) if encodes else (4, size.height // 8, size.width // 8)
    given = torch.randn(size.frames, *frame, dtype=dtype, device=device)
    vae = torch.nn.Module.to(random_vae(small), device, dtype)  # diffusers' own `to` logs a warning about any cast
    names = ["colofast", "eager", "compiled"] + ["nnpack"] * (size.nnpack and device.type == "cpu")
    return {name: partial(coding, name, encodes, vae, given) for name in names}


def workloads(scale: Scale) -> Iterator[Workload]:
    on_gpu = scale == "gpu"
    dtype = torch.float16 if on_gpu else torch.float32
    for size in SIZES[scale]:
        for way in ("decode",) if on_gpu else ("decode", "encode"):
            workload = Workload(
                f"vae_{way}_{size.name}",
                f"F={size.frames} H={size.height} W={size.width}",
                dtype,
                "forward",
                partial(build, size, way == "encode", scale == "small", dtype),
                flops=on_gpu * DECODER_FLOPS_PER_PIXEL * size.frames * size.height * size.width,
                headline=True,
                tolerance=1e-2 if on_gpu else 1e-3,  # thirty layers of rounding, in eager's result as well
            )
            yield from in_a_graph_and_not(workload, scale)

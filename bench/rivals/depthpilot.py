"""DepthPilot in idiomatic PyTorch: diffusers' UNet as it ships, with hooks that add plain PDA and a plain KAN."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import colofast
from bench.rivals.compiling import compiler_arguments
from bench.rivals.efficient_kan import efficient_kan
from bench.rivals.weights import sharing_weights

REPEATED_BLOCKS = ("SpatioTemporalResBlock", "TransformerSpatioTemporalModel")  # compiled one by one, to save minutes
RESAMPLERS = ("Upsample2D", "Downsample2D")  # lone convolutions, which gain only from a CPU's frozen weights


def compile_blocks(model: nn.Module) -> None:
    kinds = REPEATED_BLOCKS + (RESAMPLERS if next(model.parameters()).is_cpu else ())
    for block in model.modules():
        if type(block).__name__ in kinds:
            block.compile(**compiler_arguments())


def plain_pda(hidden: Tensor, depth: Tensor, gamma: Tensor) -> Tensor:
    variance, mean = torch.var_mean(hidden, (1, 2, 3), correction=0, keepdim=True)
    return hidden + gamma * (depth - mean) / torch.sqrt(variance + 1e-5)


def plain_asd(block: Any, x: Tensor) -> Tensor:
    rows, kan = block.norm(x.movedim(1, -1)), block.kan
    y = efficient_kan(
        rows.flatten(0, 2), kan.base_weight, kan.spline_weight, kan.spline_scaler, kan.grid.to(rows.dtype)
    )
    return x + y.view(rows.shape).movedim(-1, 1)


class PlainDepthPilot(nn.Module):
    """A copy of `model`, under the same names and on the same memory, that runs none of colofast's ops."""

    def __init__(self, model: Any, compiled: bool = False) -> None:
        super().__init__()
        model = sharing_weights(model)
        colofast.unpatch(model)
        self.unet, self.depth_encoder, self.gamma, self.asd = model.unet, model.depth_encoder, model.gamma, model.asd
        self.features: Tensor | None = None
        self.add_depth: Callable[..., Tensor] = (
            torch.compile(plain_pda, **compiler_arguments()) if compiled else plain_pda
        )
        self.add_splines: Callable[..., Tensor] = (
            torch.compile(plain_asd, **compiler_arguments()) if compiled else plain_asd
        )
        if compiled:
            compile_blocks(self.unet)
        for name, block in self.unet.named_modules():
            if name.replace(".", "_") in self.asd:
                block.register_forward_hook(partial(self._after_block, name))

    def _after_block(self, name: str, block: nn.Module, inputs: Any, output: Any) -> Any:
        x, *skips = output if isinstance(output, tuple) else [output]
        if name == "down_blocks.0":
            x = self.add_depth(x, self.features, self.gamma)
        x = self.add_splines(self.asd[name.replace(".", "_")], x)
        return (x, *skips) if skips else x

    def encode_depth(self, depth: Tensor) -> Tensor:
        return self.depth_encoder(depth.flatten(0, 1)[:, None].to(self.gamma.dtype))

    def denoise(self, latents: Tensor, timesteps: Tensor, embedding: Tensor, ids: Tensor, features: Tensor) -> Tensor:
        self.features = features
        sample = torch.cat([latents, torch.zeros_like(latents)], 2).to(self.gamma.dtype)
        return self.unet(sample, timesteps, embedding, ids).sample

    def forward(
        self, latents: Tensor, timesteps: Tensor, embedding: Tensor, ids: Tensor, depth: Tensor, reference: None = None
    ) -> Tensor:
        return self.denoise(latents, timesteps, embedding, ids, self.encode_depth(depth))

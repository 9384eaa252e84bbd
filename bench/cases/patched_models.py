"""One pass of other people's models after `colofast.patch`, beside the same weights plain and compiled.

`eager` and `compiled` use SDPA. `released` is Latte's default `math` attention, which is what its users start from.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

import colofast
from bench.registry import Providers, Scale, Workload, in_a_graph_and_not
from bench.rivals.compiling import compiler_arguments
from bench.rivals.diffusers_latte import random_diffusers_latte
from bench.rivals.released_latte import Attention, Block, Latte
from bench.rivals.weights import sharing_weights
from colofast.tuning.calls import Call

PROMPT_TOKENS = 120


@dataclass(frozen=True)
class Setting:
    case: Literal["patched_latte", "patched_diffusers_latte"]
    mode: Literal["forward", "train"]
    batch: int
    size: int  # of the latents; a patch is 2 x 2
    depth: int
    frames: int = 16
    width: int = 1152
    heads: int = 16

    @property
    def patches(self) -> int:
        return (self.size // 2) ** 2

    @property
    def flops(self) -> float:
        per_pair = 48 * self.width**2 + 4 * self.width * (self.patches + self.frames)  # of one token, in two blocks
        if self.case == "patched_diffusers_latte":
            per_pair += 4 * self.width * (self.width + PROMPT_TOKENS)
        return (3 if self.mode == "train" else 1) * self.batch * self.frames * self.patches * per_pair * self.depth / 2


def _narrow(size: int, frames: int, width: int) -> list[Setting]:
    return [Setting(gpu.case, gpu.mode, 2, size, 2, frames, width, width // 64) for gpu in _RELEASED_SIZES]


_RELEASED_SIZES = [  # Latte-XL/2 at 256 x 256, and Latte-1 sampling at 512 x 512 with guidance
    Setting("patched_latte", "forward", batch=2, size=32, depth=28),
    Setting("patched_latte", "train", batch=2, size=32, depth=28),
    Setting("patched_diffusers_latte", "forward", batch=2, size=64, depth=56),
    Setting("patched_diffusers_latte", "train", batch=1, size=32, depth=56),
]
SETTINGS: dict[Scale, list[Setting]] = {
    "gpu": _RELEASED_SIZES,
    "cpu": _narrow(size=16, frames=16, width=384),
    "small": _narrow(size=4, frames=2, width=64),
}


def model_and_inputs(setting: Setting, dtype: torch.dtype, device: torch.device) -> tuple[nn.Module, list[Tensor]]:
    sizes = {name: getattr(setting, name) for name in ("width", "heads", "depth", "size", "frames")}
    with device:
        latents = torch.randn(setting.batch, setting.frames, 4, setting.size, setting.size, dtype=dtype)
        timesteps = torch.randint(1000, (setting.batch,))
        if setting.case == "patched_latte":
            model, inputs = Latte(**sizes), [latents, timesteps]
        else:
            prompts = torch.randn(setting.batch, PROMPT_TOKENS, 4096, dtype=dtype)
            model, inputs = random_diffusers_latte(**sizes), [latents.transpose(1, 2).contiguous(), timesteps, prompts]
    nn.Module.to(model, device, dtype)  # diffusers' own `to` warns of modules to keep in fp32, and has none
    return model.train(setting.mode == "train"), inputs


def use_sdpa(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, Attention):
            layer.attention_mode = "sdpa"


def compile_blocks(model: nn.Module) -> None:
    use_sdpa(model)
    for layer in model.modules():
        if isinstance(layer, Block) or type(layer).__name__ == "BasicTransformerBlock":
            layer.compile(**compiler_arguments())


def model_call(plain: nn.Module, inputs: list[Tensor], prepare: Callable[[nn.Module], Any]) -> Call:
    """In training, all gradients are computed, and the latents' is the one that is checked."""
    model = sharing_weights(plain)
    prepare(model)
    latents = inputs[0].detach().requires_grad_(model.training)
    leaves = [latents, *(parameter for parameter in model.parameters() if parameter.requires_grad)]

    @torch.set_grad_enabled(model.training)
    def call() -> Tensor:
        output = model(latents, *inputs[1:])
        output = output if isinstance(output, Tensor) else output.sample
        return torch.autograd.grad(output, leaves, output.detach())[0] if model.training else output

    return call


def build(setting: Setting, dtype: torch.dtype, device: torch.device) -> Providers:
    model, inputs = model_and_inputs(setting, dtype, device)
    preparations: dict[str, Callable[[nn.Module], Any]]
    preparations = {"colofast": colofast.patch, "eager": use_sdpa, "compiled": compile_blocks}
    if setting.case == "patched_latte":
        preparations["released"] = lambda model: None
    return {name: partial(model_call, model, inputs, prepare) for name, prepare in preparations.items()}


def workloads(scale: Scale) -> Iterator[Workload]:
    for setting in SETTINGS[scale]:
        half = torch.bfloat16 if setting.mode == "train" else torch.float16
        dtype = half if scale == "gpu" else torch.float32
        shape = f"B={setting.batch} F={setting.frames} P={setting.patches} width={setting.width} blocks={setting.depth}"
        # Rounding adds up over the blocks, on our side and on the rival's that we are checked against.
        tolerance = max(1e-4, 8 * torch.finfo(dtype).eps)
        providers = partial(build, setting, dtype)
        workload = Workload(setting.case, shape, dtype, setting.mode, providers, setting.flops, tolerance=tolerance)
        yield from in_a_graph_and_not(workload, scale)

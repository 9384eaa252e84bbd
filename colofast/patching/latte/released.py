"""Latte, Endora and DiT as their authors released them, recognised by structure.

The attention, the MLP, the block and the model are each judged and swapped on their own, so that an edit to one of
them costs only that one's speed.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from colofast import ops
from colofast.nn.guards import is_observed, is_plain_linear, run_linear
from colofast.patching.latte import blocks as video_blocks
from colofast.patching.latte.blocks import TakesFrames, ignores_layout, is_idle, takes_frames
from colofast.patching.latte.released_loops import MODEL, plan_loop
from colofast.patching.recognise import Miniature, Stub, decide, has
from colofast.patching.swap import Decision, Leave, Patched, Swap

_ATTENTION = ("qkv", "proj", "attn_drop", "proj_drop", "num_heads", "scale")
_MODES = ("attention_mode", "eps", "causal", "ring_bucket_size")  # the last three are read only outside "math" mode
_TIMM_SETTINGS = ("head_dim", "attn_dim", "fused_attn")
_TIMM_NORMS = ("q_norm", "k_norm", "norm")
_TIMM_IDLE = ("attn_drop", "gate", *_TIMM_NORMS)
_MLP = ("fc1", "act", "fc2")
_MLP_IDLE = ("drop", "drop1", "drop2", "norm")  # timm's releases differ in which of these they have
_BLOCK = ("norm1", "attn", "norm2", "mlp", "adaLN_modulation")


class FusedAttention(TakesFrames):
    qkv: nn.Module
    proj: nn.Module
    attn_drop: nn.Module
    proj_drop: nn.Module
    num_heads: int
    scale: float
    attention_mode: str

    def takes_frames(self) -> bool:
        return self.attention_mode == "math" and is_idle(self.attn_drop)

    def forward(self, x: Tensor, frames: int | None = None) -> Tensor:
        if not self.takes_frames():
            return super().forward(x)
        qkv = run_linear(self.qkv, x).unflatten(-1, (3, self.num_heads, -1))
        dim = qkv.shape[-1]
        if not math.isclose(self.scale**-2, dim):  # the kernels scale by 1 / sqrt(dim); q carries any difference
            qkv = torch.cat([qkv[:, :, :1] * (self.scale * dim**0.5), qkv[:, :, 1:]], dim=2)
        if frames is None:
            out = ops.value_embed_attention_packed(qkv)
        else:
            out = ops.timestream_attention_packed(qkv.unflatten(0, (-1, frames)))
        return self.proj_drop(run_linear(self.proj, out.reshape(x.shape)))


class FusedTimmAttention(Patched):
    """DiT imports timm's attention, whose later releases add optional layers and a mask."""

    qkv: nn.Module
    proj: nn.Module
    proj_drop: nn.Module
    num_heads: int
    scale: float

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # timm obeys another scale in some releases and settings only.
        has_usual_scale = math.isclose(self.scale**-2, getattr(self, "head_dim", x.shape[-1] // self.num_heads))
        if args or kwargs or not has_usual_scale or not _are_idle(self, _TIMM_IDLE):
            return super().forward(x, *args, **kwargs)
        out = ops.value_embed_attention_packed(run_linear(self.qkv, x).unflatten(-1, (3, self.num_heads, -1)))
        return self.proj_drop(run_linear(self.proj, out.flatten(2)))


class FusedMlp(Patched):
    fc1: Any
    fc2: Any
    act: Any

    def forward(self, x: Tensor) -> Tensor:
        fc1, fc2 = self.fc1, self.fc2
        idle = _are_idle(self, _MLP_IDLE)
        if idle and _is_tanh_gelu(self.act) and not is_observed(self.act) and all(map(is_plain_linear, (fc1, fc2))):
            return ops.gelu_mlp(x, fc1.weight, fc1.bias, fc2.weight, fc2.bias)
        return super().forward(x)


class FusedBlock(TakesFrames):
    norm1: nn.LayerNorm
    norm2: nn.LayerNorm
    attn: nn.Module
    mlp: nn.Module
    adaLN_modulation: nn.Module

    def takes_frames(self) -> bool:
        return video_blocks.has_bare_norms(self) and takes_frames(self.attn) and ignores_layout(self)

    def forward(self, x: Tensor, c: Tensor, frames: int | None = None) -> Tensor:
        if not video_blocks.has_bare_norms(self):
            return super().forward(x, c)
        shift1, scale1, gate1, shift2, scale2, gate2 = self.adaLN_modulation(c)[:, None].chunk(6, dim=-1)
        _, normed = ops.modulated_norm(x, shift1, scale1, eps=self.norm1.eps)
        attended = self.attn(normed) if frames is None else self.attn(normed, frames)
        x, normed = ops.modulated_norm(x, shift2, scale2, attended, gate1, eps=self.norm2.eps)
        return torch.addcmul(x, gate2, self.mlp(normed))


def _are_idle(module: nn.Module, names: tuple[str, ...]) -> bool:
    """Whether those of the named layers that `module` has may be skipped."""
    return all(is_idle(layer) for name, layer in module._modules.items() if name in names)


def _is_tanh_gelu(layer: nn.Module) -> bool:
    return type(layer) is nn.GELU and layer.approximate == "tanh"


def plan(module: Any) -> Iterator[Decision]:
    if has(module, *_BLOCK):
        yield from (_plan_block(module), _plan_attention(module.attn), _plan_mlp(module.mlp))
    elif has(module, *MODEL):
        yield _plan_model(module)


def _plan_attention(attn: Any) -> Decision:
    if not has(attn, *_ATTENTION):
        return Leave(attn, "it is not Latte's or timm's attention")
    if not has(attn, "attention_mode"):
        return _plan_timm_attention(attn)
    if attn.attention_mode != "math":
        return Leave(
            attn,
            f"attention_mode is {attn.attention_mode!r}, and released modes other than 'math' mix up axes or are "
            "not softmax attention; set it to 'math' if the weights were trained that way",
        )
    return decide(attn, FusedAttention, "fused attention", _ATTENTION + _MODES, _small_attention)


def _plan_timm_attention(attn: nn.Module) -> Decision:
    if any(type(layer) not in (nn.Identity, nn.Dropout) for name, layer in attn.named_children() if name in _TIMM_IDLE):
        return Leave(attn, "it has norms or a gate, which DiT's attention does not")
    reads = _ATTENTION + _TIMM_SETTINGS + _TIMM_IDLE
    return decide(attn, FusedTimmAttention, "fused attention", reads, _small_timm_attention)


def _plan_mlp(mlp: Any) -> Decision:
    if not (has(mlp, *_MLP) and _is_tanh_gelu(mlp.act)):
        return Leave(mlp, "it is not two linears around a tanh GELU")
    return decide(mlp, FusedMlp, video_blocks.MLP_GAIN, _MLP + _MLP_IDLE, _small_mlp)


def _plan_block(block: Any) -> Decision:
    if not video_blocks.is_bare_norm(block.norm1) or not video_blocks.is_bare_norm(block.norm2):
        return Leave(block, video_blocks.AFFINE_NORMS)
    return decide(block, FusedBlock, video_blocks.BLOCK_GAIN, _BLOCK, _small_block)


def _plan_model(model: Any) -> Decision:
    if model.extras not in (1, 2):
        return Leave(model, "text-conditioned releases differ from one another, so the transposes stay")
    if len(model.blocks) % 2 or not all(map(_will_take_frames, list(model.blocks)[1::2])):
        return Leave(model, video_blocks.BLOCKS_LEFT)
    return plan_loop(model)


def _will_take_frames(block: Any) -> bool:
    is_lattes = has(block, *_BLOCK) and has(block.attn, "attention_mode")
    return is_lattes and all(isinstance(decision, Swap) for decision in plan(block))


# Miniatures. Every axis has its own size, so that mixing two of them up shows.


def _small_attention(attn: Any) -> Miniature:
    x = 3 * torch.randn(3, 5, 8)
    linears = {"qkv": nn.Linear(8, 24), "proj": nn.Linear(8, 8)}
    return Miniature({**linears, "attn_drop": nn.Dropout(0), "proj_drop": nn.Tanh(), "num_heads": 2}, [x])


def _small_timm_attention(attn: Any) -> Miniature:
    small = _small_attention(attn)
    norms = {name: nn.Identity() for name in _TIMM_NORMS if name in attn._modules}
    return small._replace(attributes=small.attributes | norms | {"head_dim": 4, "attn_dim": 8, "scale": 0.5})


def _small_mlp(mlp: Any) -> Miniature:
    x = 3 * torch.randn(3, 5, 8)
    idle = {name: nn.Identity() for name in _MLP_IDLE if name in mlp._modules}
    return Miniature({"fc1": nn.Linear(8, 16), "act": nn.GELU("tanh"), "fc2": nn.Linear(16, 8), **idle}, [x])


def _small_block(block: Any) -> Miniature:
    x, c = torch.randn(3, 5, 8), torch.randn(3, 8)
    layers = {
        "norm1": nn.LayerNorm(8, eps=0.1, elementwise_affine=False),
        "norm2": nn.LayerNorm(8, eps=0.2, elementwise_affine=False),
        "attn": Stub(lambda normed: normed.cumsum(1).sin()),
        "mlp": nn.Linear(8, 8),
        "adaLN_modulation": nn.Linear(8, 48),
    }
    return Miniature(layers, [x, c])

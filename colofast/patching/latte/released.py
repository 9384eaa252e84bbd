"""Latte and Endora as their authors released them, recognised by structure.

The attention, the MLP, the block and the model are each judged and swapped on their own, so that an edit to one of
them costs only that one's speed.
"""

import inspect
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from colofast import ops
from colofast.nn.guards import is_observed, is_plain_linear, run_linear
from colofast.patching.latte import blocks as video_blocks
from colofast.patching.latte.blocks import TakesFrames, ignores_layout, is_idle, takes_frames
from colofast.patching.recognise import Miniature, Stub, argument_names, decide, has
from colofast.patching.swap import Decision, Leave, Patched, Swap, original_class

_ATTENTION = ("qkv", "proj", "attn_drop", "proj_drop", "num_heads", "scale", "attention_mode")
_OTHER_MODES = ("eps", "causal", "ring_bucket_size")  # read only outside "math" mode
_MLP = ("fc1", "act", "fc2")
_MLP_IDLE = ("drop", "drop1", "drop2", "norm")  # timm's releases differ in which of these they have
_BLOCK = ("norm1", "attn", "norm2", "mlp", "adaLN_modulation")
_MODEL = ("x_embedder", "t_embedder", "pos_embed", "temp_embed", "blocks", "final_layer", "unpatchify", "extras")
_MODEL_OPTIONAL = ("y_embedder", "text_embedding_projection", "training", "out_channels", "patch_size")
_ENDORA = ("pooling", "linear", "linear_2", "cov")  # used only when image features are passed in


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
        dim = x.shape[-1] // self.num_heads
        qkv = run_linear(self.qkv, x).unflatten(-1, (3, self.num_heads, dim))
        if not math.isclose(self.scale**-2, dim):  # the kernels scale by 1 / sqrt(dim); q carries any difference
            qkv = torch.cat([qkv[:, :, :1] * (self.scale * dim**0.5), qkv[:, :, 1:]], dim=2)
        if frames is None:
            out = ops.value_embed_attention_packed(qkv)
        else:
            out = ops.timestream_attention_packed(qkv.unflatten(0, (-1, frames)))
        return self.proj_drop(run_linear(self.proj, out.reshape(x.shape)))


class FusedMlp(Patched):
    fc1: Any
    fc2: Any
    act: Any

    def forward(self, x: Tensor) -> Tensor:
        fc1, fc2 = self.fc1, self.fc2
        idle = all(is_idle(layer) for name, layer in self._modules.items() if name in _MLP_IDLE)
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


class FusedModel(Patched):
    x_embedder: nn.Module
    t_embedder: nn.Module
    y_embedder: nn.Module
    final_layer: nn.Module
    blocks: nn.ModuleList
    pos_embed: Tensor
    temp_embed: Tensor
    unpatchify: Any
    extras: int
    _options: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        # Latte, Endora and their joint image variants each order the arguments after (self, x, t) differently.
        super().__init_subclass__()
        parameters = list(inspect.signature(cls._swapped_from[1].forward).parameters.values())
        cls._options = {parameter.name: parameter.default for parameter in parameters[3:]}

    def forward(self, x: Tensor, t: Tensor, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._options, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs) or not self._can_skip_transposes(x, given):
            return super().forward(x, t, *args, **kwargs)
        options = self._options | given
        batch, frames = x.shape[:2]
        x = x.half() if options["use_fp16"] else x
        tokens = self.x_embedder(x.flatten(0, 1)) + self.pos_embed  # (B * F, P, D) from here to the end
        c = self.t_embedder(t, use_fp16=options["use_fp16"])
        if self.extras == 2:
            c = c + self.y_embedder(options["y"], self.training)
        c = c.repeat_interleave(frames, dim=0)
        for index, block in enumerate(self.blocks):
            if index == 1:
                tokens = video_blocks.add_frame_positions(tokens, self.temp_embed, frames)
            tokens = block(tokens, c, frames) if index % 2 else block(tokens, c)
        return self.unpatchify(self.final_layer(tokens, c)).unflatten(0, (batch, frames))

    def _can_skip_transposes(self, x: Tensor, given: dict[str, Any]) -> bool:
        """Anything unusual, bad input too, is for the model's own forward; its blocks are still the fused ones."""
        others = [name for name in given if name not in ("y", "use_fp16")]
        return (
            all(name in self._options and _is_default(given[name], self._options[name]) for name in others)
            and x.dim() == 5
            and x.shape[0] > 0
            and x.shape[1] == self.temp_embed.shape[1]
            and all(takes_frames(block) for index, block in enumerate(self.blocks) if index % 2)
        )


def _is_default(value: object, default: object) -> bool:
    return type(value) is type(default) and value == default


def _is_tanh_gelu(layer: nn.Module) -> bool:
    return type(layer) is nn.GELU and layer.approximate == "tanh"


def plan(module: Any) -> Iterator[Decision]:
    if has(module, *_BLOCK):
        yield from (_plan_block(module), _plan_attention(module.attn), _plan_mlp(module.mlp))
    elif has(module, *_MODEL):
        yield _plan_model(module)


def _plan_attention(attn: Any) -> Decision:
    if not has(attn, *_ATTENTION):
        return Leave(attn, "it is not Latte's attention")
    if attn.attention_mode != "math":
        return Leave(
            attn,
            f"attention_mode is {attn.attention_mode!r}, and released modes other than 'math' mix up axes or are "
            "not softmax attention; set it to 'math' if the weights were trained that way",
        )
    return decide(attn, FusedAttention, "fused attention", _ATTENTION + _OTHER_MODES, _small_attention)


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
    if not {"y", "use_fp16"} <= set(argument_names(original_class(model))):
        return Leave(model, "its forward does not take y and use_fp16, so the transposes stay")
    temporal = list(model.blocks)[1::2]
    if len(model.blocks) % 2 or not all(has(block, *_BLOCK) and _is_swapped_whole(block) for block in temporal):
        return Leave(model, video_blocks.BLOCKS_LEFT)
    decision = decide(model, FusedModel, video_blocks.MODEL_GAIN, _MODEL + _MODEL_OPTIONAL + _ENDORA, _small_model)
    return decision if isinstance(decision, Swap) else Leave(model, f"{decision.detail}, so the transposes stay")


def _is_swapped_whole(block: nn.Module) -> bool:
    return all(isinstance(decision, Swap) for decision in plan(block))


# Miniatures. Every axis has its own size, so that mixing two of them up shows.


def _small_attention(attn: Any) -> Miniature:
    x = 3 * torch.randn(3, 5, 8)
    linears = {"qkv": nn.Linear(8, 24), "proj": nn.Linear(8, 8)}
    return Miniature({**linears, "attn_drop": nn.Dropout(0), "proj_drop": nn.Tanh(), "num_heads": 2}, [x])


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


class _Mixer(TakesFrames):
    """Stands for a block: its result depends on its depth, its conditioning, and the axis along which it mixes."""

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.depth = depth

    def takes_frames(self) -> bool:
        return True

    def forward(self, x: Tensor, c: Tensor, frames: int | None = None) -> Tensor:
        sequences = x if frames is None else x.unflatten(0, (-1, frames))
        return x + 0.1 * (sequences.cumsum(1).reshape(x.shape).tanh() + c[:, None] + self.depth).sin()


def _small_model(model: Any) -> Miniature:
    batch, frames, side, width = 2, 3, 4, 8  # 2 x 2 patches of 2 channels fill the width exactly
    x, t, y = torch.randn(batch, frames, 2, side, side), torch.tensor([1, 4]), torch.tensor([3, 0])
    times, labels = torch.randn(2, 5, width), torch.randn(2, 5, width)
    attributes = {
        # Gradients are compared at the two tables, since the one that reaches x is rounded to fp16 on the way.
        "x_embedder": Stub(lambda images: images.detach().reshape(-1, side, width), patch_size=(2, 2)),
        "t_embedder": Stub(lambda t, use_fp16=False: times[int(use_fp16), t]),
        "y_embedder": Stub(lambda y, train: labels[int(train), y]),
        "pos_embed": nn.Parameter(torch.randn(1, side, width)),
        "temp_embed": nn.Parameter(torch.randn(1, frames, width)),
        "blocks": nn.ModuleList(_Mixer(depth) for depth in range(len(model.blocks))),
        "final_layer": _Mixer(-1),
        "out_channels": 2,
        "patch_size": 2,
    }
    return Miniature(attributes, [x, t], [{"y": y, "use_fp16": half} for half in (False, True)])

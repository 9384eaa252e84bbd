"""diffusers' `LatteTransformer3DModel`. This imports diffusers, so it is loaded only once such a model is met."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.activations import GEGLU, GELU, ApproximateGELU, SwiGLU
from diffusers.models.attention import BasicTransformerBlock, FeedForward
from diffusers.models.attention_processor import Attention
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.transformers.latte_transformer_3d import LatteTransformer3DModel
from torch import Tensor, nn

from colofast import ops
from colofast.nn.guards import is_plain, is_plain_linear, is_stock, run_linear
from colofast.patching.diffusers_checks import attention_objection, foreign_forward
from colofast.patching.latte import blocks as video_blocks
from colofast.patching.latte.blocks import TakesFrames, ignores_layout, is_idle, takes_frames
from colofast.patching.swap import Decision, Leave, Patched, Swap

_PER_TOKEN = (FeedForward, GELU, GEGLU, ApproximateGELU, SwiGLU)


class FusedAttention(TakesFrames):
    """Without a mask, a context of (B, L, D) also serves tokens of (B * F, P, D), and is projected only once."""

    to_q: nn.Module
    to_k: nn.Module
    to_v: nn.Module
    to_out: nn.ModuleList
    heads: int

    def takes_frames(self) -> bool:
        return attention_objection(self) is None

    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        frames: int | None = None,
        **cross_attention_kwargs: Any,
    ) -> Tensor:
        if attention_mask is not None or cross_attention_kwargs or hidden_states.dim() != 3 or not self.takes_frames():
            return super().forward(hidden_states, encoder_hidden_states, attention_mask, **cross_attention_kwargs)
        context = hidden_states if encoder_hidden_states is None else encoder_hidden_states
        q, k, v = (
            projected.unflatten(-1, (self.heads, -1))
            for projected in map(run_linear, (self.to_q, self.to_k, self.to_v), (hidden_states, context, context))
        )
        if frames is not None:
            out = ops.timestream_attention(*(part.unflatten(0, (-1, frames)) for part in (q, k, v)))
        elif encoder_hidden_states is None:
            out = ops.value_embed_attention(q, k, v)
        else:
            queries = q.unflatten(0, (k.shape[0], -1)).flatten(1, 2)  # (B, F * P, heads, dim)
            out = F.scaled_dot_product_attention(*(part.transpose(1, 2) for part in (queries, k, v))).transpose(1, 2)
        return self.to_out[1](run_linear(self.to_out[0], out.reshape(q.shape).flatten(2)))


class FusedFeedForward(Patched):
    net: Any

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        act, drop, out, *rest = self.net
        if args or kwargs or rest or not (is_plain(act, GELU) and act.approximate == "tanh" and is_idle(drop)):
            return super().forward(hidden_states, *args, **kwargs)
        if not (is_stock(act, "gelu") and is_plain_linear(act.proj) and is_plain_linear(out)):
            return super().forward(hidden_states)
        return ops.gelu_mlp(hidden_states, act.proj.weight, act.proj.bias, out.weight, out.bias)


class FusedBlock(TakesFrames):
    norm1: nn.LayerNorm
    norm2: nn.LayerNorm
    attn1: nn.Module
    attn2: nn.Module | None
    ff: nn.Module
    scale_shift_table: Tensor
    _chunk_size: int | None

    def _is_fused(self) -> bool:
        return self._chunk_size is None and _is_usual_block(self) and video_blocks.has_bare_norms(self)

    def takes_frames(self) -> bool:
        attentions = all(attn is None or takes_frames(attn) for attn in (self.attn1, self.attn2))
        return self._is_fused() and attentions and ignores_layout(self, _PER_TOKEN)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        timestep: Any = None,
        cross_attention_kwargs: dict[str, Any] | None = None,
        class_labels: Tensor | None = None,
        added_cond_kwargs: dict[str, Tensor] | None = None,
        frames: int | None = None,
    ) -> Tensor:
        x, context, context_mask = hidden_states, encoder_hidden_states, encoder_attention_mask
        if cross_attention_kwargs or not self._is_fused():
            unused = (cross_attention_kwargs, class_labels, added_cond_kwargs)
            return super().forward(x, attention_mask, context, context_mask, timestep, *unused)
        modulation = self.scale_shift_table + timestep.reshape(x.shape[0], 6, x.shape[-1])
        shift1, scale1, gate1, shift2, scale2, gate2 = modulation.chunk(6, dim=1)
        x = x.to(torch.promote_types(x.dtype, gate1.dtype))  # under autocast the table makes the residual fp32
        _, normed = ops.modulated_norm(x, shift1, scale1, eps=self.norm1.eps)
        across = {} if frames is None else {"frames": frames}
        branch = self.attn1(normed, encoder_hidden_states=None, attention_mask=attention_mask, **across)
        if self.attn2 is not None:  # cross-attention has no norm before it and no gate after it
            x = torch.addcmul(x, gate1, branch)
            branch = self.attn2(x, encoder_hidden_states=context, attention_mask=context_mask)
            gate1 = torch.ones_like(gate1)
        x, normed = ops.modulated_norm(x, shift2, scale2, branch, gate1, eps=self.norm2.eps)
        return torch.addcmul(x, gate2, self.ff(normed))


class FusedModel(Patched):
    config: Any
    pos_embed: nn.Module
    adaln_single: nn.Module
    caption_projection: nn.Module
    transformer_blocks: nn.ModuleList
    temporal_transformer_blocks: nn.ModuleList
    norm_out: nn.Module
    proj_out: nn.Module
    temp_pos_embed: Tensor
    scale_shift_table: Tensor
    out_channels: int
    gradient_checkpointing: bool
    _gradient_checkpointing_func: Any

    def forward(
        self,
        hidden_states: Tensor,
        timestep: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        enable_temporal_attentions: bool = True,
        return_dict: bool = True,
    ) -> Any:
        mask = encoder_attention_mask
        batch, _, frames, height, width = hidden_states.shape
        # A batch that disagrees with the prompts' is an error, which diffusers' own forward reports.
        usual = encoder_hidden_states is not None and encoder_hidden_states.shape[0] == batch
        if not (usual and enable_temporal_attentions and all(map(takes_frames, self.temporal_transformer_blocks))):
            options = (enable_temporal_attentions, return_dict)
            return super().forward(hidden_states, timestep, encoder_hidden_states, mask, *options)

        tokens = self.pos_embed(hidden_states.transpose(1, 2).flatten(0, 1))  # (B * F, P, D) from here to the end
        sizes = {"resolution": None, "aspect_ratio": None}
        times = self.adaln_single(timestep, added_cond_kwargs=sizes, batch_size=batch, hidden_dtype=tokens.dtype)
        modulation, time = (part.repeat_interleave(frames, dim=0) for part in times)
        context = self.caption_projection(encoder_hidden_states)
        if mask is not None or not all(map(takes_frames, self.transformer_blocks)):
            context = context.repeat_interleave(frames, dim=0)

        pairs = zip(self.transformer_blocks, self.temporal_transformer_blocks, strict=False)
        for index, (spatial, temporal) in enumerate(pairs):
            tokens = self._run_block(spatial, tokens, None, context, mask, modulation, None, None)
            if index == 0 and frames > 1:
                tokens = video_blocks.add_frame_positions(tokens, self.temp_pos_embed.to(tokens.dtype), frames)
            tokens = self._run_block(temporal, tokens, None, None, None, modulation, None, None, None, frames)

        shift, scale = (self.scale_shift_table + time[:, None]).chunk(2, dim=1)
        patches = self.proj_out(torch.addcmul(shift, self.norm_out(tokens), 1 + scale))
        size = self.config.patch_size
        rows, columns = height // size, width // size
        patches = patches.reshape(batch, frames, rows, columns, size, size, self.out_channels)
        images = patches.permute(0, 1, 6, 2, 4, 3, 5).reshape(batch, frames, -1, rows * size, columns * size)
        sample = images.transpose(1, 2)
        return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)

    def _run_block(self, block: nn.Module, *args: Any) -> Tensor:
        if self.gradient_checkpointing and torch.is_grad_enabled():
            return self._gradient_checkpointing_func(block, *args)
        return block(*args)


def _feed_forward_objection(ff: Any) -> str | None:
    act = ff.net[0]
    return None if type(act) is GELU and act.approximate == "tanh" else "its activation is not a tanh GELU"


def _is_usual_block(block: Any) -> bool:
    return block.norm_type == "ada_norm_single" and block.pos_embed is None and not block.only_cross_attention


def _block_objection(block: Any) -> str | None:
    if not _is_usual_block(block):
        return "it is not a plain 'ada_norm_single' block"
    return None if all(map(video_blocks.is_bare_norm, (block.norm1, block.norm2))) else video_blocks.AFFINE_NORMS


_LAYERS = (
    (Attention, FusedAttention, "fused attention, while it has diffusers' own processor", lambda _: None),
    (FeedForward, FusedFeedForward, video_blocks.MLP_GAIN, _feed_forward_objection),
    (BasicTransformerBlock, FusedBlock, video_blocks.BLOCK_GAIN, _block_objection),
)


def _plan_layers(blocks: nn.Module) -> Iterator[Decision]:
    for module in blocks.modules():
        for stock, mixin, gain, objection in _LAYERS:
            if isinstance(module, stock):
                reason = foreign_forward(module, stock, mixin) or objection(module)
                yield Leave(module, reason) if reason else Swap(module, mixin, gain)


def plan(model: Any) -> Iterator[Decision]:
    temporal = list(_plan_layers(model.temporal_transformer_blocks))
    yield from (*_plan_layers(model.transformer_blocks), *temporal)
    if reason := foreign_forward(model, LatteTransformer3DModel, FusedModel):
        yield Leave(model, f"{reason}, so the transposes stay")
    elif any(isinstance(decision, Leave) and not isinstance(decision.module, FeedForward) for decision in temporal):
        yield Leave(model, video_blocks.BLOCKS_LEFT)
    else:
        yield Swap(model, FusedModel, video_blocks.MODEL_GAIN)

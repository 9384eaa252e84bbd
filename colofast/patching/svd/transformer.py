"""diffusers' `TransformerSpatioTemporalModel`: a block within each frame, one across the frames, and their blend.

Two things are left for the next norm or the blend to add: each branch's output, and an offset. The offset gathers all
that is the same for every token of a frame, namely the frame's position and each cross-attention to a single token.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.activations import GEGLU
from diffusers.models.transformers.transformer_temporal import TransformerTemporalModelOutput
from torch import Tensor, nn

from colofast import ops
from colofast.nn.guards import is_plain, is_plain_linear, run_linear
from colofast.ops import native
from colofast.ops.backend import compute_dtype
from colofast.patching.autoencoder.pending import Pending, add_biases, run_norm
from colofast.patching.svd.layers import Conditions, Path, VideoLayer, as_images, as_tokens, mix


class FusedTransformer(VideoLayer):
    norm: nn.Module
    proj_in: nn.Module
    transformer_blocks: nn.ModuleList
    temporal_transformer_blocks: Any
    time_mixer: nn.Module
    proj_out: nn.Module
    gradient_checkpointing: bool
    _gradient_checkpointing_func: Any

    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        image_only_indicator: Tensor | None = None,
        return_dict: bool = True,
    ) -> Any:
        context, images = encoder_hidden_states, image_only_indicator
        if context is None or images is None or not self.is_fused():
            return super().forward(hidden_states, context, images, return_dict)
        out = self.fused_in_layout(hidden_states, Conditions(images.shape[-1], context=context, images=images))
        return TransformerTemporalModelOutput(sample=out) if return_dict else (out,)

    def fused(self, x: Tensor, conditions: Conditions) -> Tensor:
        frames, derive = conditions.frames, conditions.derive
        tokens = run_linear(self.proj_in, as_tokens(run_norm(self.norm, Pending(x))[1]))
        positions = derive(_frame_positions, self, len(x) // frames, frames, tokens.dtype, tokens.device)
        first_frames = conditions._replace(context=derive(_first_frames, conditions.context, frames))
        for block, temporal_block in zip(self.transformer_blocks, self.temporal_transformer_blocks, strict=True):
            if torch.is_grad_enabled() and self.gradient_checkpointing:  # of this block alone, as in diffusers
                recipe = partial(_spatial_block, block)
                tokens, offset, branch = self._gradient_checkpointing_func(recipe, tokens, *conditions)
            else:
                tokens, offset, branch = _spatial_block(block, tokens, *conditions)
            path, normed = _norm(temporal_block.norm_in, Path(tokens, derive(add_biases, offset, positions)), branch)
            spatial = Path(path.x, offset)
            branch = _feed_forward(temporal_block.ff_in, normed, temporal_block._chunk_size)
            del tokens, normed
            path, branch = _block(temporal_block, path, branch, first_frames, across_frames=True)
            tokens = mix(self.time_mixer, spatial, path, branch, conditions)
        return as_images(run_linear(self.proj_out, tokens), x) + x


def _spatial_block(block: Any, tokens: Tensor, *conditions: Any) -> tuple[Tensor, Tensor | None, Tensor]:
    """`_block` with flat arguments and results, as a checkpoint takes them."""
    path, branch = _block(block, Path(tokens), None, Conditions(*conditions), across_frames=False)
    return path.x, path.offset, branch


def _block(
    block: Any, path: Path, branch: Tensor | None, conditions: Conditions, across_frames: bool
) -> tuple[Path, Tensor]:
    """Self-attention, cross-attention and the feed-forward on `path + branch`. The result is such a pair too."""
    context, derive = conditions.context, conditions.derive
    path, normed = _norm(block.norm1, path, branch)
    branch = _self_attention(block.attn1, normed, conditions, across_frames)
    if block.attn2 is not None and context is not None:
        if context.shape[1] == 1:
            path = Path(path.x, derive(add_biases, path.offset, derive(_single_token_attention, block, context)))
        else:
            path, normed = _norm(block.norm2, path, branch)
            branch = _cross_attention(block.attn2, normed, context)
    path, normed = _norm(block.norm3, path, branch)
    del branch
    return path, _feed_forward(block.ff, normed, block._chunk_size, 0 if across_frames else block._chunk_dim)


def _norm(norm: Any, path: Path, branch: Tensor | None) -> tuple[Path, Tensor]:
    total, normed = ops.add_layer_norm(path.x, norm.weight, norm.bias, branch, path.offset, norm.eps)
    return Path(total, path.offset), normed


def _self_attention(attn: Any, x: Tensor, conditions: Conditions, across_frames: bool) -> Tensor:
    linears = attn.to_q, attn.to_k, attn.to_v
    tokens = x.unflatten(0, (-1, conditions.frames)) if across_frames else x
    # The C++ kernels gain nothing from one wide product, and stacking the weights is a pass over them.
    if not (x.is_cpu and native.is_preferred(x)) and all(map(_is_bare_matrix, linears)):
        weight = conditions.derive(_stacked, compute_dtype(x), *(linear.weight for linear in linears))
        packed = ops.timestream_attention_packed if across_frames else ops.value_embed_attention_packed
        out = packed(F.linear(tokens, weight).unflatten(-1, (3, attn.heads, -1)))
    else:
        attend = ops.timestream_attention if across_frames else ops.value_embed_attention
        out = attend(*(run_linear(linear, tokens).unflatten(-1, (attn.heads, -1)) for linear in linears))
    return run_linear(attn.to_out[0], out.reshape(*x.shape[:2], -1))


def _is_bare_matrix(linear: Any) -> bool:
    return is_plain(linear, nn.Linear) and linear.bias is None and type(linear.weight) in (nn.Parameter, Tensor)


def _stacked(dtype: torch.dtype, *weights: Tensor) -> Tensor:
    return torch.cat(weights).to(dtype)


def _single_token_attention(block: Any, context: Tensor) -> Tensor:
    """(B * F, C). A softmax over one key is 1 whatever the query, so every token gets that key's value."""
    attn = block.attn2
    out = attn.to_out[0](attn.to_v(context))[:, 0]
    if not torch.is_grad_enabled():
        return out
    # DDP waits for the skipped layers' gradients, which are zero. Running them on no tokens gives exactly those.
    skipped = block.norm2, attn.to_q, attn.to_k
    if any(parameter.requires_grad for layer in skipped for parameter in layer.parameters()):
        queries = attn.to_q(block.norm2(out.detach()[:0].to(block.norm2.weight.dtype)))
        out = out + (queries + attn.to_k(context.detach()[:0, 0])).sum()
    return out


def _cross_attention(attn: Any, x: Tensor, context: Tensor) -> Tensor:
    projected = attn.to_q(x), attn.to_k(context), attn.to_v(context)
    out = F.scaled_dot_product_attention(*(part.unflatten(2, (attn.heads, -1)).transpose(1, 2) for part in projected))
    return attn.to_out[0](out.transpose(1, 2).flatten(2))


def _feed_forward(ff: Any, x: Tensor, chunk_size: int | None, chunk_dim: int = 0) -> Tensor:
    if chunk_size is not None:  # enable_forward_chunking, which saves memory
        return torch.cat([_feed_forward(ff, chunk, None) for chunk in x.split(chunk_size, chunk_dim)], chunk_dim)
    gate, _, last, *rest = ff.net
    if not rest and type(gate) is GEGLU and is_plain_linear(gate.proj) and is_plain_linear(last):
        return ops.geglu_mlp(x, gate.proj.weight, gate.proj.bias, last.weight, last.bias)
    return ff(x)


def _frame_positions(model: Any, batch: int, frames: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return model.time_pos_embed(model.time_proj(torch.arange(frames, device=device)).to(dtype)).repeat(batch, 1)


def _first_frames(context: Tensor, frames: int) -> Tensor:
    """The temporal blocks of a clip attend to the context of its first frame."""
    return context[::frames].repeat_interleave(frames, dim=0)

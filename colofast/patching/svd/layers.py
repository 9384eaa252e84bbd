"""What SVD's two kinds of layer share: their conditions, their guard and their blend.

Activations are channels-last (B * F, C, H, W). The same memory is (B * F, P, C) tokens, which attention reads along P
or along F, and a (B, C, F, P) image, on which a 3x1x1 convolution is a 3x1 one. So nothing is ever permuted.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from diffusers.models.activations import GEGLU
from diffusers.models.attention import BasicTransformerBlock, FeedForward, TemporalBasicTransformerBlock
from diffusers.models.attention_processor import Attention
from diffusers.models.embeddings import TimestepEmbedding, Timesteps
from diffusers.models.resnet import AlphaBlender, ResnetBlock2D, TemporalResnetBlock
from torch import Tensor, nn

from colofast import ops
from colofast.nn.guards import is_observed, is_stock
from colofast.ops.backend import compute_dtype
from colofast.patching.autoencoder.pending import channels_last
from colofast.patching.clip_cache import Derive, afresh
from colofast.patching.diffusers_checks import attention_objection
from colofast.patching.latte.blocks import is_dropping
from colofast.patching.swap import Patched

_TORCH_LAYERS = (nn.ModuleList, nn.Dropout, nn.SiLU, nn.LayerNorm, nn.GroupNorm)
_STOCK = (*_TORCH_LAYERS, FeedForward, TimestepEmbedding, Timesteps)
_HELPERS = {GEGLU: "gelu", AlphaBlender: "get_alpha"}  # methods that are skipped along with `forward`


class Conditions(NamedTuple):
    """What a layer is given besides its activations. Tensors have a row for each frame of each clip."""

    frames: int
    time: Tensor | None = None
    activated_time: Tensor | None = None  # SiLU(time), which every residual block starts from
    context: Tensor | None = None  # (B * F, L, D)
    images: Tensor | None = None  # diffusers' image_only_indicator, (B, F); None where it is known to be zeros
    time_is_per_clip: bool = False
    derive: Derive = afresh

    @classmethod
    def of(cls, frames: int, time: Tensor | None, **others: Any) -> "Conditions":
        return cls(frames, time, None if time is None else F.silu(time), **others)

    def indicator(self, x: Tensor) -> Tensor:
        """`images` as diffusers' own code takes it."""
        return x.new_zeros(len(x) // self.frames, self.frames) if self.images is None else self.images


class VideoLayer(Patched):
    """A layer that is fused as a whole, or else runs diffusers' own forward."""

    def is_fused(self) -> bool:
        return not self.steps_aside() and objection(self) is None

    def fused(self, x: Tensor, conditions: Conditions) -> Tensor:
        """Takes and gives channels-last activations, in autocast's dtype."""
        raise NotImplementedError

    def fused_in_layout(self, x: Tensor, conditions: Conditions) -> Tensor:
        """For callers other than colofast, which get back the layout that they gave."""
        out = self.fused(channels_last(x, compute_dtype(x)), conditions)
        return out.contiguous() if x.is_contiguous() else out


def objection(layer: nn.Module) -> str | None:
    """Why the fused path might not give what the layers inside `layer` would. It runs on every call."""
    for child in layer._modules.values():
        if child is None:
            continue
        if _is_projection(child):
            parts, reason = list(child.modules()) if child._modules else [child], None  # called, unless it is bare
        else:
            parts, reason = [child], _unusual(child) or objection(child)
        if reason:
            return reason
        if any(is_observed(part) or is_dropping(part) for part in parts):
            return "a layer in it has a hook, a wrapper or active dropout"
    return None


def _is_projection(layer: nn.Module) -> bool:
    """Whether `layer` is a linear or a convolution, or PEFT's adapter around one."""
    inner = layer._modules.get("base_layer", layer._modules.get("original_module"))
    if inner is not None and layer.__module__.startswith("peft."):
        return _is_projection(inner)
    return isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d)


def _unusual(part: Any) -> str | None:
    kind = type(part)
    if kind is Attention:
        reason = attention_objection(part)
        return reason and f"its attention is unusual: {reason}"
    if kind in (ResnetBlock2D, TemporalResnetBlock) and "nonlinearity" not in part._modules:
        usual = False
    elif kind is ResnetBlock2D:
        usual = part.time_embedding_norm == "default" and part.output_scale_factor == 1
        usual = usual and not (part.up or part.down or part.skip_time_act)
    elif kind is TemporalResnetBlock:
        usual = part.conv_shortcut is None
    elif kind is BasicTransformerBlock:
        usual = part.norm_type == "layer_norm" and part.pos_embed is None and not part.only_cross_attention
    elif kind is TemporalBasicTransformerBlock:
        usual = part.is_res
    elif kind in (nn.LayerNorm, nn.GroupNorm):
        usual = part.bias is not None
    elif kind in _HELPERS:
        usual = is_stock(part, _HELPERS[kind])
    else:
        usual = kind in _STOCK
    return None if usual else f"it holds a {kind.__name__} that SVD does not"


def as_tokens(images: Tensor) -> Tensor:
    return images.flatten(2).mT


def as_images(tokens: Tensor, like: Tensor) -> Tensor:
    return tokens.unflatten(1, like.shape[2:]).movedim(-1, 1)


class Path(NamedTuple):
    """The (B * F, P, C) tokens `x + offset`, not yet added up. The offset is (C,) or (B * F, C)."""

    x: Tensor
    offset: Tensor | None = None


def mix(mixer: Any, spatial: Path, temporal: Path, branch: Tensor, conditions: Conditions) -> Tensor:
    """What an `AlphaBlender` makes of `spatial` and `temporal + branch`."""
    share = conditions.derive(_temporal_share, mixer, conditions.images)
    offset = conditions.derive(_mixed_offset, spatial.offset, temporal.offset, share)
    return ops.blend(spatial.x, branch, share, None if temporal.x is spatial.x else temporal.x, offset)


def _temporal_share(mixer: Any, images: Tensor | None) -> Tensor:
    """(1,) or (B * F,), in fp32 or wider."""
    alpha = mixer.mix_factor.to(torch.promote_types(mixer.mix_factor.dtype, torch.float32))
    if mixer.merge_strategy != "fixed":
        alpha = alpha.sigmoid()
    if mixer.merge_strategy == "learned_with_images" and images is not None:
        alpha = torch.where(images.flatten().bool(), 1.0, alpha)
    share = 1 - alpha
    return 1 - share if mixer.switch_spatial_to_temporal_mix else share


def _mixed_offset(spatial: Tensor | None, temporal: Tensor | None, share: Tensor) -> Tensor | None:
    if temporal is None:  # it includes the spatial one
        return None
    share = share[:, None]
    return share * temporal if spatial is None else torch.lerp(spatial.to(share), temporal.to(share), share)

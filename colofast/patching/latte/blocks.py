"""What the two Latte families share: how a temporal block runs without transposes, and when nobody can tell.

Both Lattes hold tokens as (B * F, P, D) and copy them to (B * P, F, D) and back around each temporal block. Only the
attention in that block looks along F, and it can do so through strides; every other layer works token by token. So a
patched block takes `frames`, and with it attends across frames on the tokens as they lie.
"""

from typing import Any

from torch import Tensor, nn

from colofast.nn.guards import is_observed, is_plain
from colofast.patching.swap import Patched

MODEL_GAIN = "no temporal transposes, unless a hook, dropout or an unknown adapter would notice"
BLOCK_GAIN = "gate, residual, LayerNorm and modulation in one kernel"
MLP_GAIN = "GELU fused with its linears, while they have no adapter, hook or dropout"
BLOCKS_LEFT = "a temporal block is wrapped or was partly left, so the transposes stay"
AFFINE_NORMS = "its norms are not LayerNorms without weights"

_PER_TOKEN = (Patched, nn.Sequential, nn.ModuleList, nn.Identity, nn.Dropout, nn.LayerNorm, nn.GELU, nn.SiLU)


class TakesFrames(Patched):
    """A mixin whose `forward` accepts `frames` whenever `takes_frames` holds."""

    def takes_frames(self) -> bool:
        raise NotImplementedError


def takes_frames(module: object) -> bool:
    return isinstance(module, TakesFrames) and module.takes_frames()


def is_bare_norm(norm: object) -> bool:
    return type(norm) is nn.LayerNorm and not norm.elementwise_affine and len(norm.normalized_shape) == 1


def has_bare_norms(block: Any) -> bool:
    """Whether `modulated_norm` may do the work of the block's two norms."""
    first, second = block.norm1, block.norm2
    return is_bare_norm(first) and is_bare_norm(second) and not (is_observed(first) or is_observed(second))


def is_dropping(module: nn.Module) -> bool:
    return isinstance(module, nn.Dropout) and module.training and module.p > 0


def is_idle(layer: Any) -> bool:
    """Whether `layer` would hand back its input with nobody watching, so that it may be skipped."""
    return is_plain(layer, nn.Identity) or (is_plain(layer, nn.Dropout) and not is_dropping(layer))


def ignores_layout(module: nn.Module, per_token: tuple[type, ...] = ()) -> bool:
    """Whether `module` and all inside it are known to treat tokens alike in any order; `per_token` adds classes."""
    if isinstance(module, nn.Linear) or type(module).__module__.startswith("peft."):
        parts = module.modules() if module._modules else [module]
        return not any(is_observed(part) or is_dropping(part) for part in parts)
    if is_observed(module) or is_dropping(module) or not isinstance(module, _PER_TOKEN + per_token):
        return False
    if type(module) is nn.SiLU and module.inplace:  # it overwrites a condition that other blocks share
        return False
    return all(ignores_layout(child, per_token) for child in module._modules.values() if child is not None)


def add_frame_positions(tokens: Tensor, table: Tensor, frames: int) -> Tensor:
    """Adds `table` (1, F, D) to `tokens` (B * F, P, D)."""
    return (tokens.unflatten(0, (-1, frames)) + table[:, :, None]).flatten(0, 1)

"""EndoGen's semantic-aware token masking: dropout that spares the segments whose tokens differ most."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colofast.ops import native
from colofast.ops.backend import HAS_TRITON, dense_rows, exceeds, is_exporting
from colofast.ops.dispatch import Way, Ways, beyond, op
from colofast.ops.kernel_op import kernel_op, needs_reference

if HAS_TRITON:
    from colofast.kernels.sat_mask import sat_apply, sat_scores

RULES = ("paper", "released")
MAX_SEGMENT = 256  # a segment stays in one program's registers


def _segment_rates(scores: Tensor, p_max: float, rule: str) -> Tensor:
    largest = scores.amax(1 if rule == "paper" else (0, 2), keepdim=True)
    # Where the largest is zero or not finite, every score is set equal to it.
    ratios = (scores / largest).masked_fill_(~((largest > 0) & (largest < math.inf)), 1)
    return ratios.neg_().add_(1).mul_(p_max)


def _token_rates(rates: Tensor, length: int, segment: int) -> Tensor:
    rates = rates.repeat_interleave(segment, dim=1)
    return F.pad(rates, (0, 0, 0, length % segment)) if length % segment else rates


def _segment_scores(tokens: Tensor, rule: str) -> Tensor:
    """(B, segments, segment, C) -> (B, segments, 1 or C)."""
    # Measured from the first token, a constant channel scores exactly zero; a rounded mean would leave noise.
    shifted = tokens - tokens[:, :, :1]
    scores = shifted.sub_(shifted.mean(2, keepdim=True)).pow_(2).sum(2)  # the variance's divisor would cancel
    return scores.sum(2, keepdim=True) if rule == "paper" else scores


def _rates_at_any_length(x: Tensor, segment: int, p_max: float, rule: str) -> Tensor:
    """For an export, which may not ask whether there are no segments, or one, or tokens left over."""
    length = x.shape[1]
    starts = torch.arange(length // segment + 2, device=x.device)[:, None] * segment
    is_partial = starts + segment > length
    tokens = x[:, (starts + torch.arange(segment, device=x.device)).clamp(max=length - 1)]
    rates = _segment_rates(_segment_scores(tokens, rule).masked_fill(is_partial, 0), p_max, rule)
    return rates.masked_fill(is_partial, 0)[:, torch.arange(length, device=x.device) // segment]


def sat_rates_ref(x: Tensor, segment: int, p_max: float, rule: str) -> Tensor:
    clips, length, channels = x.shape
    segments = length // segment
    wide = torch.promote_types(x.dtype, torch.float32)
    if is_exporting():
        return _rates_at_any_length(x.detach().to(wide), segment, p_max, rule)
    if clips == 0 or segments == 0:
        return x.new_zeros((clips, length, 1 if rule == "paper" else channels), dtype=wide)
    tokens = x.detach()[:, : segments * segment].unflatten(1, (segments, segment)).to(wide)
    return _token_rates(_segment_rates(_segment_scores(tokens, rule), p_max, rule), length, segment)


def sat_mask_ref(x: Tensor, segment: int, p_max: float, rule: str, generator: torch.Generator | None) -> Tensor:
    return torch.where(_draws(x, rule, generator) > sat_rates_ref(x, segment, p_max, rule), x, 0)


def _draws(x: Tensor, rule: str, generator: torch.Generator | None) -> Tensor:
    """In (0, 1], so that a rate of 0 never drops and a rate of 1 always does."""
    shape = (*x.shape[:2], 1) if rule == "paper" else x.shape[1:]
    return 1 - torch.rand(shape, dtype=torch.float32, **_drawn_by(generator, x)).to(x.device)


def _drawn_by(generator: torch.Generator | None, x: Tensor) -> dict[str, Any]:
    """As in diffusers, a CPU generator may serve GPU tensors."""
    return {"device": x.device} if generator is None else {"device": generator.device, "generator": generator}


@kernel_op("sat_scores")
def _scores(x: Tensor, segment: int, released: bool) -> list[Tensor]:
    return sat_scores(dense_rows(x), segment, released)


@_scores.register_fake
def _(x: Tensor, segment: int, released: bool) -> list[Tensor]:
    summary = x.new_empty((x.shape[0], x.shape[1] // segment), dtype=torch.float32)
    return [summary.new_empty((*summary.shape, x.shape[2])), summary] if released else [summary]


@kernel_op("sat_apply")
def _mask(x: Tensor, scores: Tensor, largest: Tensor | None, seed: Tensor | None, segment: int, p_max: float) -> Tensor:
    """Without a seed, the rates. `largest` is for the released rule."""
    summaries = [each.contiguous() for each in (scores, largest) if each is not None]
    return sat_apply(x if seed is None else dense_rows(x), summaries, seed, segment, p_max)


@_mask.register_fake
def _(x: Tensor, scores: Tensor, largest: Tensor | None, seed: Tensor | None, segment: int, p_max: float) -> Tensor:
    if seed is None:
        return x.new_empty((*x.shape[:2], 1 if largest is None else x.shape[2]), dtype=torch.float32)
    return x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, *tensors, ctx.segment, ctx.p_max = inputs
    ctx.save_for_backward(*tensors)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    settings = *ctx.saved_tensors, ctx.segment, ctx.p_max
    if needs_reference([grad]):
        is_kept = _mask(torch.ones(grad.shape, dtype=grad.dtype, device=grad.device), *settings) != 0
        return torch.where(is_kept, grad, 0), *[None] * 5
    return _mask(grad, *settings), *[None] * 5


_mask.register_autograd(_gradients, setup_context=_save)


@kernel_op("sat_rates_native")
def _native_rates(x: Tensor, segment: int, p_max: float, released: bool) -> Tensor:
    rates = _empty_rates(x, segment, p_max, released)
    native.run("sat_rates", dense_rows(x), segment, p_max, released, into=[rates])
    return rates


def _empty_rates(x: Tensor, segment: int, p_max: float, released: bool) -> Tensor:
    clips, length, channels = x.shape
    return x.new_empty((clips, length // segment, channels if released else 1))


@kernel_op("sat_keep_native")
def _native_keep(x: Tensor, rates: Tensor, draws: Tensor, segment: int) -> Tensor:
    y = torch.empty_like(x, memory_format=torch.contiguous_format)
    draws = draws if draws.ndim == 3 else draws.expand(x.shape)
    native.run("sat_keep", dense_rows(x), dense_rows(rates), dense_rows(draws), segment, into=[y])
    return y


def _native_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, rates, draws, ctx.segment = inputs
    ctx.save_for_backward(rates, draws)


def _native_gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    rates, draws = ctx.saved_tensors
    if needs_reference([grad]):
        return torch.where(draws > _token_rates(rates, grad.shape[1], ctx.segment), grad, 0), None, None, None
    return _native_keep(grad, rates, draws, ctx.segment), None, None, None


_native_rates.register_fake(_empty_rates)
_native_keep.register_fake(lambda x, *_: x.new_empty(x.shape))
_native_keep.register_autograd(_native_gradients, setup_context=_native_save)


def check_sat_settings(segment: int, p_max: float, rule: str) -> None:
    if not isinstance(segment, int) or segment < 1:
        raise ValueError(f"segment must be a whole number of tokens, 1 or more, and got {segment!r}")
    if not 0 <= p_max <= 1:
        raise ValueError(f"p_max must be a probability, from 0 to 1, and got {p_max!r}")
    if rule not in RULES:
        raise ValueError(f"rule must be 'paper' or 'released', and got {rule!r}")


def _in_torch(x: Tensor, segment: int, p_max: float, rule: str, generator: Any, masks: bool) -> Tensor:
    return sat_mask_ref(x, segment, p_max, rule, generator) if masks else sat_rates_ref(x, segment, p_max, rule)


def _in_cpp(x: Tensor, segment: int, p_max: float, rule: str, generator: Any, masks: bool) -> Tensor:
    rates = _native_rates(x.detach(), segment, p_max, rule == "released")
    return (
        _native_keep(x, rates, _draws(x, rule, generator), segment)
        if masks
        else _token_rates(rates, x.shape[1], segment)
    )


def _in_triton(x: Tensor, segment: int, p_max: float, rule: str, generator: Any, masks: bool) -> Tensor:
    # A seed that torch draws onto the device follows its generators, checkpointing and graph replay, with no sync.
    seed = torch.randint(2**62, (1,), **_drawn_by(generator, x)).to(x.device) if masks else None
    scores, largest = (*_scores(x.detach(), segment, rule == "released"), None)[:2]
    return _mask(x if masks else x.detach(), scores, largest, seed, segment, p_max)


def _ways(x: Tensor, segment: int, p_max: float, rule: str, generator: torch.Generator | None, masks: bool) -> Ways:
    check_sat_settings(segment, p_max, rule)
    if x.ndim != 3 or x.shape[2] == 0 or not x.is_floating_point():
        raise ValueError(f"x must be floating point and shaped (B, L, C), and got {x.dtype} {tuple(x.shape)}")
    if generator is not None and generator.device.type not in ("cpu", x.device.type):
        raise ValueError(f"generator must be on the CPU or on x's device, and got {generator.device} and {x.device}")
    for_cpu = Way(_in_torch if x.shape[0] == 0 or exceeds(segment, x.shape[1]) else _in_cpp)
    return Ways(_in_torch, {"triton": Way(_in_triton, beyond(MAX_SEGMENT, segment, "segments")), "native": for_cpu})


def _without_chance(work: Any, x: Tensor, segment: int, p_max: float, rule: str, *_: Any) -> tuple[Tensor, Tensor]:
    """Back ends draw differently, so the rates are compared, and a mask that drops nothing."""
    return work(x, segment, p_max, rule, None, False), work(x, segment, 0.0, rule, None, True)


_rates = op("sat_rates", "nlC")(_ways)
_masked = op("sat_mask", "nlC", trial=_without_chance)(_ways)


def sat_rates(x: Tensor, *, segment: int = 8, p_max: float = 0.3, rule: str = "paper") -> Tensor:
    """The probabilities with which `sat_mask` drops embeddings. Each is `p_max * (1 - score / largest)`.

    Args:
        x: (B, L, C).
        segment: Tokens that share a rate.
        p_max: The rate in the most uniform segments.
        rule: By "paper", a segment's score is its tokens' variance averaged over channels, and the largest is its
            clip's. By "released", each channel has its own score, and the largest is its segment's, over the batch and
            channels.

    Returns:
        (B, L, 1), or (B, L, C) by the released rule, in fp32 (fp64 for fp64) and with no gradient. The rate is zero
            after the last whole segment, and where the largest score is zero or not finite.

    Example:
        >>> ops.sat_rates(torch.randn(2, 16, 32)).shape
        torch.Size([2, 16, 1])
    """
    return _rates(x, segment, p_max, rule, None, False)


def sat_mask(
    x: Tensor, *, segment: int = 8, p_max: float = 0.3, rule: str = "paper", generator: torch.Generator | None = None
) -> Tensor:
    """Zeroes embeddings at the rates of `sat_rates`, without rescaling.

    Args:
        x: (B, L, C), with no class token.
        segment: As for `sat_rates`.
        p_max: As for `sat_rates`.
        rule: "paper" draws once for each clip and token. "released" draws for each token and channel, and the batch
            shares the draws.
        generator: On the CPU or on the device of `x`.

    Example:
        >>> masked = ops.sat_mask(torch.randn(2, 16, 32), generator=torch.Generator().manual_seed(0))
    """
    return _masked(x, segment, p_max, rule, generator, True)

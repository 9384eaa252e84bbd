"""From logits to a token: guidance, top-k, temperature, top-p and the draw.

The draw is a race, in which the largest weight times an independent 1 / Exp(1) wins with exactly its share of the
total. The vocabulary is laid out as a table; its rows race by their sums, then the winner's tokens race. So 16,384
tokens need 256 random numbers, few enough to draw ahead from any generator. And unlike a search of the cumulative sum,
a race keeps its winner when rounding nudges the logits, as another batch size does.
"""

import math
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from colofast.ops.backend import HAS_TRITON, check_alike, dense
from colofast.ops.dispatch import Ways, Work, beyond, on_triton, op
from colofast.ops.kernel_op import kernel_op

if HAS_TRITON:
    from colofast.kernels.sample_tokens import sample_tokens_fwd

MAX_VOCABULARY = 16384  # a clip's logits stay in one program's registers
FP32_RANGE = 1e-30, 1e30  # a temperature beyond it acts as its ends do, and would make 0 / 0 or inf / inf
Setting = float | Tensor


@dataclass(frozen=True)
class TokenSampling:
    guidance_scale: float = 1.0
    top_k: int = 2000  # ties with the k-th are kept; 0 keeps every token
    top_p: float = 1.0  # the token that crosses it is kept; among equals, lower indices come first
    temperature: float = 1.0  # 0 is greedy

    def __post_init__(self) -> None:
        if not isinstance(self.top_k, Integral) or self.top_k < 0:
            raise ValueError(f"top_k must be a positive integer, or 0 to keep every token, not {self.top_k!r}")
        ranges = [
            ("guidance_scale", -FP32_RANGE[1], FP32_RANGE[1], "a finite number"),
            ("top_p", 0.0, 1.0, "between 0 and 1"),
            ("temperature", 0.0, math.inf, "a positive number, or 0 for greedy decoding"),
        ]
        for name, lowest, highest, wanted in ranges:
            if not isinstance(value := getattr(self, name), Real) or not lowest <= float(value) <= highest:
                raise ValueError(f"{name} must be {wanted}, not {value!r}")

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    def numbers(self, vocab: int) -> tuple[float, float, float, float]:
        """Guidance, temperature, top-k and top-p, as they are computed with. A cut that is not made is infinite."""
        return (
            float(self.guidance_scale),
            min(max(float(self.temperature), FP32_RANGE[0]), FP32_RANGE[1]),
            float(self.top_k) if 0 < self.top_k < vocab else math.inf,
            float(self.top_p) if self.top_p < 1 else math.inf,
        )


def _table(vocab: int) -> tuple[int, int]:
    """(rows, columns): powers of two, about square."""
    bits = max((vocab - 1).bit_length(), 2)
    return 1 << bits // 2, 1 << (bits + 1) // 2


def noise_size(vocab: int) -> int:
    """How many random numbers one draw takes."""
    return sum(_table(vocab))


def race_noise_(uniform: Tensor) -> Tensor:
    """Turns draws from [0, 1) into `sample_tokens`' noise, in place. It is finite and positive."""
    return uniform.clamp_(min=2**-25).log_().reciprocal_().neg_()


@torch.library.custom_op("colofast::kth_largest_on_cpu", mutates_args=())
def _kth_largest_on_cpu(scores: Tensor, k: int) -> Tensor:
    return torch.from_numpy(np.partition(scores.numpy(), -k)[:, [-k]])


@_kth_largest_on_cpu.register_fake
def _(scores: Tensor, k: int) -> Tensor:
    return scores.new_empty((scores.shape[0], 1))


def _kth_largest(scores: Tensor, k: Setting) -> Tensor:
    if isinstance(k, Tensor):
        place = (k.clamp(max=scores.shape[1]) - 1).long()
        return scores.sort(descending=True).values.index_select(1, place[None])
    if scores.is_cpu and scores.numel() >= 4096:  # NumPy's selection is vectorised: several times faster than torch's
        return _kth_largest_on_cpu(scores, int(k))
    return scores.topk(int(k), sorted=False).values.amin(1, keepdim=True)


def _matters(setting: Setting, neutral: float) -> bool:
    """A step can be skipped only where the host knows that it does nothing."""
    return isinstance(setting, Tensor) or setting != neutral


def token_weights(scores: Tensor, temperature: Setting, top_k: Setting, top_p: Setting) -> Tensor:
    """Each token's probability, up to a factor for each clip."""
    weights = scores - scores.amax(1, keepdim=True)
    (weights.div_(temperature) if _matters(temperature, 1) else weights).exp_()
    if _matters(top_k, math.inf):
        weights.mul_(torch.ge(scores, _kth_largest(scores, top_k), out=torch.empty_like(scores)))
    if _matters(top_p, math.inf):
        ordered, order = weights.sort(descending=True, stable=True)
        sums = ordered.cumsum(1)
        ordered[:, 1:] *= sums[:, :-1] <= top_p * sums[:, -1:]
        weights.scatter_(1, order, ordered)
    return weights


def sample_tokens_ref(
    logits: Tensor, null: Tensor | None, noise: Tensor | None, held: Tensor | None, *numbers: float
) -> Tensor:
    guidance, temperature, top_k, top_p = numbers if held is None else held.unbind()
    scores = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if null is not None:
        scores = null + guidance * (scores - null)
    if noise is None:
        return scores.argmax(1)
    vocab = scores.shape[1]
    rows, cols = _table(vocab)
    weights = token_weights(scores, temperature, top_k, top_p)
    weights = (weights if vocab == rows * cols else F.pad(weights, (0, rows * cols - vocab))).reshape(-1, rows, cols)
    row_noise, col_noise = noise.split_with_sizes((rows, cols), 1)
    row = weights.sum(2).mul_(row_noise).argmax(1)
    col = weights[torch.arange(len(row), device=row.device), row].mul_(col_noise).argmax(1)
    return col.add_(row, alpha=cols).clamp_(max=vocab - 1)


@kernel_op("sample_tokens")
def _sample(
    logits: Tensor,
    null: Tensor | None,
    noise: Tensor | None,
    held: Tensor | None,
    guidance: float,
    temperature: float,
    top_k: float,
    top_p: float,
) -> Tensor:
    noise = noise if noise is None or noise.stride(1) == 1 else noise.contiguous()
    tensors = logits.contiguous(), dense(null), noise, dense(held)
    return sample_tokens_fwd(*tensors, _table(logits.shape[1]), guidance, temperature, top_k, top_p)


@_sample.register_fake
def _(logits: Tensor, *rest: object) -> Tensor:
    return logits.new_empty(logits.shape[0], dtype=torch.long)


def _with_every_cut(
    work: Work, logits: Tensor, null: Tensor | None, noise: Tensor | None, held: Tensor | None, *_: float
) -> Tensor:
    """One compiled kernel serves all settings, so it is checked with some that take each of its branches."""
    numbers = TokenSampling(2.0, logits.shape[1] // 8, 0.9, 0.8).numbers(logits.shape[1])
    noise = None if noise is None else noise.abs()
    return work(logits, null, noise, None if held is None else held.new_tensor(numbers), *numbers)


@op("sample_tokens", "nV nV nN S", trial=_with_every_cut)
def _apply(logits: Tensor, *rest: object) -> Ways:
    return on_triton(sample_tokens_ref, _sample, beyond(MAX_VOCABULARY, logits.shape[1], "a vocabulary"))


def sample_tokens(
    logits: Tensor,
    noise: Tensor | None,
    sampling: TokenSampling,
    null: Tensor | None = None,
    held: Tensor | None = None,
) -> Tensor:
    """One token for each row of `logits`, always in range.

    Args:
        logits: (B, vocab).
        noise: `race_noise_(torch.rand(B, noise_size(vocab)))`. Greedy decoding needs none.
        sampling: The settings.
        null: The unconditional logits, for guidance.
        held: `sampling.numbers(vocab)` in an fp32 tensor, which is then read in their place. A CUDA graph follows
            new values in it, but not a change to or from greedy decoding.

    Example:
        >>> sample_tokens(torch.tensor([[0.0, 2.0, 1.0]]), None, TokenSampling(temperature=0))
        tensor([1])
    """
    if logits.ndim != 2 or logits.shape[1] == 0 or not logits.is_floating_point():
        raise ValueError(f"logits must be floating point (batch, vocab), and got {logits.dtype} {tuple(logits.shape)}")
    clips, vocab = logits.shape
    if sampling.greedy:
        noise = None
    elif noise is None or noise.shape != (clips, noise_size(vocab)) or noise.dtype != torch.float32:
        found = None if noise is None else f"{noise.dtype} {tuple(noise.shape)}"
        raise ValueError(f"noise must be float32 and shaped {(clips, noise_size(vocab))}, and got {found}")
    if null is None and sampling.guidance_scale != 1:
        raise ValueError(f"guidance_scale {sampling.guidance_scale} needs the null logits; give them, or leave it at 1")
    if held is not None and (held.shape, held.dtype) != ((4,), torch.float32):
        raise ValueError(f"held must be float32 and shaped (4,), and got {held.dtype} {tuple(held.shape)}")
    check_alike("shape", logits=logits, null=null)
    check_alike("device", logits=logits, null=null, noise=noise, held=held)

    return _apply(logits.detach(), None if null is None else null.detach(), noise, held, *sampling.numbers(vocab))

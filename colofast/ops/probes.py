"""Small random stand-ins for an op's arguments, in the layout of a real call.

An op gives each argument's axes as a word. A capital is an axis that keeps its size, and the rest shrink: `l` to a few
hundred, `n` to a few, and any other letter to a tile or so. `*` stands for any number of the last kind, and `+` of `n`.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from colofast.kernels.launch import next_power_of_2

_CAPS = {"n": 5, "+": 5, "l": 304}
_TILE = 16
_WIDEST_GAP = 8


class Probe(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None is contiguous
    dtype: torch.dtype
    requires_grad: bool
    letters: str
    is_weight: bool

    def draw(self, generator: torch.Generator, device: torch.device) -> Tensor:
        strides = self.strides or torch.empty(self.shape, device="meta").stride()
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, strides, strict=True))
        values = torch.randn(span, generator=generator, device="cpu")
        scale = max(math.prod(self.shape[1:]), 1) ** -0.5 if self.is_weight else 1.0
        values = (values * scale if self.dtype.is_floating_point else values > 0).to(device, self.dtype)
        return values.as_strided(self.shape, strides).requires_grad_(self.requires_grad)

    def kind(self) -> tuple[Any, ...]:
        """What may choose a kernel's code: the widths, the order of the axes, and roughly the length of a sequence."""
        sizes = zip(self.shape, self.letters, strict=True)
        widths = [n if axis.isupper() else next_power_of_2(n) if axis == "l" else n > 1 for n, axis in sizes]
        order = self.strides and sorted(range(len(widths)), key=self.strides.__getitem__)
        return widths, order, self.dtype, self.requires_grad


def _letters(word: str, rank: int) -> str:
    many = next((letter for letter in word if letter in "*+"), "")
    return (word.replace(many, many * (rank - len(word) + 1)) if many else word)[-rank:] if rank else ""


def _shrunk(size: int, letter: str) -> int:
    """Equal sizes stay equal, and a multiple of 16 stays one, since Triton compiles apart for those."""
    cap = _CAPS.get(letter, _TILE)
    if letter.isupper():
        return operator.index(size)
    if torch.compiler.is_compiling():  # the size may be a symbol, and a comparison with the cap would fix it
        from torch.fx.experimental.symbolic_shapes import has_static_value

        if not has_static_value(size):
            return cap
    return size if size <= cap + 3 else cap + 3 * bool(size % _TILE and cap >= _TILE)


def _strides(x: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    """With the order of the axes of `x`, and with gaps where it has them."""
    strides, old_span, new_span = [0] * x.ndim, 1, 1
    for stride, axis in sorted((stride, axis) for axis, stride in enumerate(x.stride()) if stride):
        strides[axis] = new_span * (1 if x.shape[axis] == 1 else min(max(stride // old_span, 1), _WIDEST_GAP))
        if x.shape[axis] > 1:
            old_span, new_span = stride * x.shape[axis], strides[axis] * shape[axis]
    return tuple(strides)


def _setting(x: Any, word: str) -> Any:
    if isinstance(x, int) and word == "*":  # a position, which may come as a tensor too
        return 0
    if torch.compiler.is_compiling() and isinstance(x, int | float):
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        return guard_scalar(x)
    return None if isinstance(x, torch.Generator) else x


def describe(arguments: Sequence[Any], axes: Sequence[str]) -> tuple[Any, ...]:
    """A `Probe`'s fields for each tensor, and the settings as they are. The last word serves any further arguments."""
    described: list[Any] = []
    for index, x in enumerate(arguments):
        word = axes[min(index, len(axes) - 1)]
        if not isinstance(x, Tensor):
            described.append(_setting(x, word))
            continue
        letters = _letters(word, x.ndim)
        shape = tuple([_shrunk(size, letter) for size, letter in zip(x.shape, letters, strict=True)])
        strides = None if torch.compiler.is_compiling() else _strides(x, shape)
        is_weight = index > 0 and word.isalpha() and word.isupper()
        described.append((shape, strides, x.dtype, x.requires_grad and torch.is_grad_enabled(), letters, is_weight))
    return tuple(described)


def kind_of(described: Sequence[Any]) -> list[Any]:
    """Calls of one kind share a verdict. Of a real number, only whether it is zero can choose a kernel's code."""
    return [Probe(*x).kind() if isinstance(x, tuple) else bool(x) if isinstance(x, float) else x for x in described]


def draw(described: Sequence[Any], device: torch.device) -> list[Any]:
    """The same values on every call."""
    generator = torch.Generator().manual_seed(0)
    return [Probe(*each).draw(generator, device) if isinstance(each, tuple) else each for each in described]

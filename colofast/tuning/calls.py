"""Repeatable calls of an op, and the comparison of their results. The benchmarks use these too."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Call = Callable[[], Any]  # does the work once, and returns a tensor, an array or a sequence of them
Cast = Callable[[Tensor], Tensor]
TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}  # of `relative_error`
FP8_TOLERANCE = 2e-2  # a value near a tie may round the other way, which moves it by a tenth


class Case(NamedTuple):
    """Work to tune for. Its call gives the reference's result under `colofast.backend("torch")`."""

    op: str
    shape: str
    dtype: torch.dtype
    # Makes the inputs, which are not kept between measurements, and passes each through the cast that it is given.
    build: Callable[[Cast], Call]
    repeats: int = 1  # in the job that the case stands for


def op_call(function: Callable[..., Any], inputs: Sequence[Tensor], mode: str) -> Call:
    """A call of `function(*inputs)`: its outputs, or in "train" mode the gradients of all the inputs."""
    if mode != "train":
        return torch.no_grad()(lambda: function(*inputs))
    leaves = [x.detach().requires_grad_() for x in inputs]
    grads: list[Tensor] = []

    def forward_and_backward() -> Sequence[Tensor]:
        result = function(*leaves)
        outputs = [result] if isinstance(result, Tensor) else list(result)
        if not grads:  # drawn on the first call, alike for every provider
            generator = torch.Generator(outputs[0].device).manual_seed(1)
            grads.extend(torch.randn(y.shape, generator=generator, device=y.device, dtype=y.dtype) for y in outputs)
            for index, y in enumerate(outputs):  # the next layer would hand a gradient back in its input's layout
                if y.is_cpu and y.is_contiguous(memory_format=torch.channels_last):
                    grads[index] = grads[index].contiguous(memory_format=torch.channels_last)
        return torch.autograd.grad(outputs, leaves, grads)

    return forward_and_backward


def as_weights(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The same memory as parameters, which are the only inputs that Inductor freezes."""
    return [nn.Parameter(x.detach(), requires_grad=False) for x in tensors]


def as_tensors(result: Any) -> list[Tensor]:
    if isinstance(result, list | tuple):
        return [x for part in result for x in as_tensors(part)]
    return [] if result is None else [torch.as_tensor(result).detach()]


def relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest ‖a - e‖ / ‖e‖ over the outputs; NaN if any is."""
    pairs = ((a.float().reshape(e.shape), e.float()) for a, e in zip(actual, expected, strict=True))
    return torch.tensor([((a - e).norm() / e.norm().clamp_min(1e-30)).item() for a, e in pairs]).max().item()

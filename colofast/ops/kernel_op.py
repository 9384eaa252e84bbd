"""A kernel as a torch operator, and its gradients where a kernel cannot give them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from colofast.kernels.launch import recorder
from colofast.ops.backend import PLAIN_TENSORS, is_transformed
from colofast.ops.plans import Plans, giving_no_views, is_intercepted, signature


class KernelOp:
    """`torch.library.custom_op`, which an eager call goes round: the dispatcher costs more than a small kernel does.

    Arguments are positional, and the first is a tensor or a list of them. So is the result, which may also be a tuple.
    """

    def __init__(self, name: str, function: Callable[..., Any], mutates: Sequence[str]) -> None:
        self._function, self._plans = giving_no_views(function), Plans()
        self._operator = torch.library.custom_op(f"colofast::{name}", function, mutates_args=mutates)
        self._differentiable: Callable[..., Any] = self._operator  # which refuses a backward pass that it lacks
        self.register_fake = self._operator.register_fake

    def register_autograd(
        self, backward: Callable[..., Any], setup_context: Callable[..., None] = lambda *_, **__: None
    ) -> None:
        self._operator.register_autograd(backward, setup_context=setup_context)

        def forward(ctx: Any, *arguments: Any) -> Any:
            result = self._run(arguments)
            setup_context(ctx, arguments, result)
            ctx.gives_list = isinstance(result, list)
            return tuple(result) if ctx.gives_list else result

        def gradients(ctx: Any, *grads: Tensor) -> Any:
            return backward(ctx, list(grads)) if ctx.gives_list else backward(ctx, *grads)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
        function: Any = type(self._operator._name, (torch.autograd.Function,), methods)
        self._differentiable = function.apply

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._operator(*arguments)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            is_seen = is_intercepted() or type(arguments[0]) not in PLAIN_TENSORS
            return (self._operator if is_seen else self._differentiable)(*arguments)
        return self._run(arguments)

    def _run(self, arguments: Sequence[Any]) -> Any:
        key = signature(arguments)
        if work := self._plans.get(key):
            return work(*arguments)
        if key:
            self._plans.keep(key, self._function, replays=True)
        return (self._function if key or recorder.get() else self._operator)(*arguments)


def kernel_op(name: str, mutates: Sequence[str] = ()) -> Callable[[Callable[..., Any]], KernelOp]:
    return lambda function: KernelOp(name, function, mutates)


def needs_reference(grads: Sequence[Tensor]) -> bool:
    """Whether this backward pass is itself being differentiated, or batched as for a Jacobian."""
    if torch.is_grad_enabled() or is_transformed():
        return True
    return not torch.compiler.is_compiling() and any(map(torch._C._functorch.is_legacy_batchedtensor, grads))


def stand_in(shape: Sequence[int], like: Tensor) -> Tensor:
    """For `reference_gradients`, in place of an argument that was not saved because no gradient reads its values."""
    return torch.zeros(shape, dtype=like.dtype, device=like.device, requires_grad=True)


def reference_gradients(
    reference: Callable[..., Any], tensors: Sequence[Tensor | None], grads: Sequence[Tensor]
) -> list[Any]:
    """The gradient of each of `tensors` that requires one, through `reference(*tensors)`, and None for the rest."""
    is_differentiated = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(grads[0].device.type, enabled=False):
        # Fresh views: one tensor may itself depend on another, and that path is not this op's to follow.
        views = [None if x is None else x.view_as(x) for x in tensors]
        result = reference(*views)
    outputs = result if isinstance(result, tuple) else (result,)
    pairs = [(y, grad.to(y.dtype)) for y, grad in zip(outputs, grads, strict=True) if y.requires_grad]
    if not pairs:
        return [None] * len(views)
    outputs, grads = zip(*pairs, strict=True)
    wanted = [x for x in views if x is not None and x.requires_grad]
    found = iter(torch.autograd.grad(outputs, wanted, grads, create_graph=is_differentiated, allow_unused=True))
    return [next(found) if x is not None and x.requires_grad else None for x in views]

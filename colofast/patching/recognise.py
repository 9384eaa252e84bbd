"""Tells whether research code, which we cannot import, does what its attribute names suggest.

Research layers are copied from repository to repository and edited on the way, so names prove little. A layer is
swapped only if its `forward` reads nothing that the released one does not, and if a miniature of it computes the same
with and without the swap.
"""

import inspect
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import product
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from colofast.nn.guards import has_own
from colofast.ops.backend import backend
from colofast.patching.swap import Decision, Leave, Patched, Swap, original_class, patched_class


class Miniature(NamedTuple):
    """Small replacements for a module's layers, weights and sizes, and the calls to try on the result."""

    attributes: dict[str, Any]
    args: list[Tensor]
    keywords: Sequence[dict[str, Any]] = ({},)
    training: Sequence[bool] = (False, True)
    call: Callable[..., Any] = operator.call  # is given the module, then the arguments


Shrink = Callable[[Any], Miniature]


def has(module: object, *names: str) -> bool:
    """Unlike `hasattr`, this is false for wrappers such as PEFT's, which pass look-ups on to the model inside."""
    if not isinstance(module, nn.Module):
        return False
    stores = (vars(module), module._modules, module._parameters, module._buffers)
    return all(hasattr(type(module), name) or any(name in store for store in stores) for name in names)


def argument_names(cls: type[nn.Module]) -> list[str]:
    return list(inspect.signature(cls.forward).parameters)[1:]


def other_arguments(module: nn.Module, mixin: type[Patched]) -> str | None:
    """An objection if `mixin` could not stand in for every call that the module's own forward accepts."""
    ours, theirs = argument_names(mixin), argument_names(original_class(module))
    if ours[-2:] == ["args", "kwargs"]:  # it hands on what it does not know
        ours = ours[:-2]
        theirs = theirs[: len(ours)]
    if "frames" in ours:  # passed only by colofast's own loops
        ours.remove("frames")
    return None if theirs == ours else f"its forward takes ({', '.join(theirs)}), not ({', '.join(ours)})"


def decide(module: nn.Module, mixin: type[Patched], gain: str, reads: Collection[str], *shrinks: Shrink) -> Decision:
    """Swaps `module` if its own code reads no attribute but `reads`, and matches `mixin` in every miniature."""
    objection = _unfamiliar_code(module, reads) or other_arguments(module, mixin)
    for shrink in shrinks:
        objection = objection or different_behaviour(module, mixin, shrink)
    return Leave(module, objection) if objection else Swap(module, mixin, gain)


class Stub(nn.Module):
    """A function that takes the place of a layer in a miniature."""

    function: Callable[..., Tensor]

    def __init__(self, function: Callable[..., Tensor], **attributes: Any) -> None:
        super().__init__()
        vars(self).update(attributes, function=function)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.function(*args, **kwargs)


def _unfamiliar_code(module: nn.Module, reads: Collection[str]) -> str | None:
    cls = original_class(module)
    if sum("forward" in vars(base) for base in cls.__mro__ if base is not nn.Module) > 1:
        return "it is a subclass with its own forward"
    if not inspect.isfunction(cls.forward) or hasattr(cls.forward, "__wrapped__"):
        return "its forward is decorated or compiled"
    if not has_own(cls, "forward", cls.forward):  # the one that it hides cannot be tried
        return "other code has replaced its class's forward; patch again once that is undone"
    extra = other_attributes(module, cls.forward, reads)
    return f"its forward uses {', '.join(sorted(extra))}, which the released one does not" if extra else None


def other_attributes(module: nn.Module, method: Callable[..., Any], reads: Collection[str]) -> set[str]:
    """The attributes of `module` that `method` uses besides `reads`."""
    # Behaviour behind a flag would pass any trial made while the flag is off. Checkpointing would pass every trial.
    own = set(dir(module)) - set(dir(nn.Module)) - {"training"}
    names = _names_used(original_class(module), method)
    return {name for name in names if name in own or "checkpoint" in name} - set(reads)


def _names_used(cls: type, method: Callable[..., Any]) -> set[str]:
    """Every attribute and global that `method` names, itself or through the methods and properties of `cls`."""
    names: set[str] = set()
    pending: list[object] = [method]
    while pending:
        item = pending.pop()
        code = getattr(item.fget if isinstance(item, property) else item, "__code__", item)
        if isinstance(code, CodeType):
            new = set(code.co_names) - names
            names |= new
            pending += [*code.co_consts, *(getattr(cls, name, None) for name in new if not hasattr(nn.Module, name))]
    return names


def different_behaviour(module: nn.Module, mixin: type[Patched], shrink: Shrink) -> str | None:
    """An objection if a miniature of `module` gives other outputs or gradients with `mixin` than without."""
    cls = original_class(module)
    with _usual_conditions():
        try:
            expected, stores = _trial(module, cls, shrink)
            actual, _ = _trial(module, patched_class(mixin, cls), shrink)
        except Exception as error:  # the user's code on our inputs: any failure means that we do not know it
            return f"its forward is not called like the released one ({type(error).__name__}: {error})"
        if stores:
            return "its forward stores something on the module"
        if len(actual) != len(expected) or not all(map(_close, actual, expected)):
            return "its forward computes something other than the released one"
    return None


@contextmanager
def _usual_conditions() -> Iterator[None]:
    """fp32 on the CPU with gradients, whatever the caller has set.

    Global hooks are held off too: they would send a mixin back to the module's own forward, which always agrees.
    """
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.inference_mode(False),
        torch.enable_grad(),
        backend("torch"),
        ExitStack() as undo,
    ):
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        for kind in ("forward", "forward_pre", "backward", "backward_pre"):
            hooks = getattr(nn.modules.module, f"_global_{kind}_hooks")
            undo.callback(hooks.update, hooks.copy())
            hooks.clear()
        yield


def _trial(module: nn.Module, cls: type[nn.Module], shrink: Shrink) -> tuple[list[Tensor | None], bool]:
    """The results of every call on a miniature of class `cls`, and whether one of them set an attribute."""
    torch.default_generator.manual_seed(0)
    small = shrink(module)
    shell = _shell(module, cls, small.attributes)
    results, stores = [], False
    for training, keywords in product(small.training, small.keywords):
        state = _state(shell.train(training))
        results += _results(shell, small, keywords)
        stores |= _state(shell) != state
    return results, stores


def _results(module: nn.Module, small: Miniature, keywords: dict[str, Any]) -> list[Tensor | None]:
    """The outputs, then gradients of the inputs and weights: an edit can change those alone."""
    args = [arg.clone().requires_grad_(arg.is_floating_point()) for arg in small.args]
    output = small.call(module, *args, **keywords)
    outputs = output if type(output) is tuple and len(output) > 1 else (output,)
    if not all(isinstance(each, Tensor | None) for each in outputs):
        raise TypeError(f"it returns a {type(output).__name__}")
    loss = torch.stack([each.sin().sum() for each in outputs if each is not None]).sum()
    leaves = [leaf for leaf in (*args, *module.parameters()) if leaf.requires_grad]
    return [*outputs, *torch.autograd.grad(loss, leaves, materialize_grads=True)]


def _shell(module: nn.Module, cls: type[nn.Module], attributes: dict[str, Any]) -> nn.Module:
    """A `cls` with the settings of `module` and the given attributes, but none of its weights, layers or hooks."""
    shell = object.__new__(cls)
    bound = ("forward", "_compiled_call_impl")  # these would call `module` itself
    vars(shell).update({name: value for name, value in vars(module).items() if name not in bound})
    nn.Module.__init__(shell)
    for name, value in attributes.items():
        setattr(shell, name, value)
    return shell


def _state(module: nn.Module) -> dict[str, int]:
    return {name: id(value) for name, value in vars(module).items()}


def _close(actual: Tensor | None, expected: Tensor | None) -> bool:
    if actual is None or expected is None:
        return actual is expected
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    # Loose enough for the reduced-precision matmuls that a user may have turned on; an edit changes far more.
    rounding = 1e-4 if torch.get_float32_matmul_precision() == "highest" else 1e-2
    return bool((actual - expected).norm() <= rounding * expected.norm())

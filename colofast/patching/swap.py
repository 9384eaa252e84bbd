"""The class swap: a module gets a subclass of its own class, and keeps everything else that it holds."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import MethodType
from typing import Any, ClassVar, SupportsIndex

import torch
from torch import nn

from colofast.nn.guards import has_own
from colofast.ops.backend import current_backend, transform_obstacle


class Patched(nn.Module):
    """Base of every family's mixins. A mixin overrides `forward`; `super().forward` is the module's own.

    A mixin has no `__init__` and adds nothing to the instance, so putting the old class back undoes it.
    """

    _swapped_from: ClassVar[tuple[type["Patched"], type[nn.Module]]]
    unpatched_class: ClassVar[type[nn.Module]]

    def steps_aside(self) -> bool:
        """Whether the class's own forward must run: someone replaced it or its checkpointing, or a transform is on.

        Under a forced back end the ops are reached all the same, so that they can refuse.
        """
        original = self.unpatched_class
        if not has_own(original, "forward", original.forward) or has_own_checkpointing(self):
            return True
        return transform_obstacle() is not None and current_backend() in ("auto", "torch")

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # The combined class cannot be imported by name, so pickle and deepcopy rebuild it from its two halves.
        return _new_patched, self._swapped_from, self.__getstate__()

    def before_unpatch(self) -> None:
        """Puts right anything that the module's own class would not expect to find."""


def has_own_checkpointing(module: nn.Module) -> bool:
    """Whether a user's function checkpoints the blocks of diffusers' `module`, and so must be handed them.

    It may choose by the block, or be reentrant, which our deferred biases would not survive.
    """
    function = module.__dict__.get("gradient_checkpointing") and module.__dict__.get("_gradient_checkpointing_func")
    return (
        bool(function) and not getattr(function, "__module__", "").startswith("diffusers.") and torch.is_grad_enabled()
    )


@dataclass(frozen=True)
class Swap:
    """A family's decision to put `mixin` in front of the class of `module`; `detail` says what that gains."""

    module: nn.Module
    mixin: type[Patched]
    detail: str


@dataclass(frozen=True)
class Leave:
    """A family's decision not to touch a module that looks like one of its own; `detail` says why."""

    module: nn.Module
    detail: str


Decision = Swap | Leave
Family = Callable[[nn.Module], Iterable[Decision]]
"""Is shown every module of a model, changes nothing, and yields decisions on that module or those inside it."""


_classes: dict[tuple[type, type], type[Patched]] = {}


def patched_class(mixin: type[Patched], original: type[nn.Module]) -> type[Patched]:
    """The one class that has `mixin` in front of `original`."""
    # The name and module stay the original's: diffusers writes them into saved configs, and accelerate matches on them.
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__, "__doc__": original.__doc__}
    bases = (mixin, original)
    if bases not in _classes:
        own = {"_swapped_from": bases, "unpatched_class": original, "forward": _guarded(mixin, original)}
        _classes[bases] = type(original.__name__, bases, {**names, **own})
    return _classes[bases]


def _guarded(mixin: Any, original: Any) -> Callable[..., Any]:
    def forward(self: Patched, *args: Any, **kwargs: Any) -> Any:
        return (original if self.steps_aside() else mixin).forward(self, *args, **kwargs)

    forward.__code__ = forward.__code__.replace()  # torch.compile counts its recompilations by code object
    return functools.wraps(original.forward)(forward)  # export and Trainers read its signature


def _new_patched(mixin: type[Patched], original: type[nn.Module]) -> Patched:
    return object.__new__(patched_class(mixin, original))


def original_class(module: nn.Module) -> type[nn.Module]:
    """The class that `module` has without the patch."""
    return _without_mixin(type(module))


def _without_mixin(cls: type) -> type:
    if not issubclass(cls, Patched):
        return cls
    if "_swapped_from" in vars(cls):
        return cls._swapped_from[1]
    # Someone swapped the class again after us, as torch's parametrizations and FSDP do: keep their layer.
    return type(cls.__name__, tuple(_without_mixin(base) for base in cls.__bases__), dict(vars(cls)))


def _saved_forwards(module: nn.Module) -> list[str]:
    """Attributes that hold the class's `forward` bound to `module`, as accelerate's offload hooks leave behind."""
    return [
        name
        for name, value in vars(module).items()
        if isinstance(value, MethodType) and value.__self__ is module and value.__func__ is type(module).forward
    ]


def is_pinned(module: nn.Module) -> bool:
    """Whether `forward` was replaced on the instance by something that a change of class would not reach."""
    return "forward" in vars(module) and not _saved_forwards(module)


def set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    saved = _saved_forwards(module)
    module.__class__ = cls
    for name in saved:
        vars(module)[name] = MethodType(cls.forward, module)

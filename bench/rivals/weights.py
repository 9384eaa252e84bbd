"""Random weights that are quick to draw, and that providers share."""

import copy
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

DRAWN = 2**20 - 3  # a prime, so that no two rows of a weight start at the same place in the cycle


class RepeatedDraws(TorchDispatchMode):
    """Layers made on a CPU draw DRAWN uniform values and repeat them. Its generator takes seconds for a gigabyte."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.uniform_.default or not (args[0].is_cpu and args[0].is_contiguous()):
            return func(*args, **(kwargs or {}))
        first, *rest = args[0].view(-1).split(DRAWN)
        func(first, *args[1:], **(kwargs or {}))
        for part in rest:
            part.copy_(first[: len(part)])
        return args[0]


def sharing_weights(model: nn.Module) -> Any:
    """A copy on the same memory. Its classes, layouts and dtypes can change, and leave `model` as it is."""
    return copy.deepcopy(model, {id(x): nn.Parameter(x.detach(), x.requires_grad) for x in model.parameters()})

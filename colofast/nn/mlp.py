"""The feed-forward branch of a transformer block."""

import torch.nn.functional as F
from torch import Tensor, nn

from colofast import ops


def is_plain(layer: nn.Module, *kinds: type) -> bool:
    """Whether the layer is one of `kinds` and no more: no adapter, subclass, hook or replaced forward."""
    hooked = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
    return type(layer) in kinds and not hooked and "forward" not in vars(layer)


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether the layer's weight and bias are all there is to it."""
    return is_plain(layer, nn.Linear) and layer.bias is not None and type(layer.weight) in (nn.Parameter, Tensor)


class GeluMLP(nn.Module):
    """Linear, tanh GELU, linear."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.fc2 = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        if is_plain_linear(self.fc1) and is_plain_linear(self.fc2):
            return ops.gelu_mlp(x, self.fc1.weight, self.fc1.bias, self.fc2.weight, self.fc2.bias)
        return self.fc2(F.gelu(self.fc1(x), approximate="tanh"))

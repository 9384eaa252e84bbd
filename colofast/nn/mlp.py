"""The feed-forward branch of a transformer block."""

import torch.nn.functional as F
from torch import Tensor, nn

from colofast import ops
from colofast.nn.guards import is_plain_linear


class GeluMLP(nn.Module):
    """The linear layer `fc1`, a tanh GELU and the linear layer `fc2`, on (..., width).

    If either layer has a hook or an adapter such as LoRA, both are called as ordinary modules.

    Args:
        width: The channels of the input and of the result.
        hidden: The channels between the two layers.

    Example:
        >>> colofast.nn.GeluMLP(8, 32)(torch.randn(2, 5, 8)).shape
        torch.Size([2, 5, 8])
    """

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.fc2 = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        if is_plain_linear(self.fc1) and is_plain_linear(self.fc2):
            return ops.gelu_mlp(x, self.fc1.weight, self.fc1.bias, self.fc2.weight, self.fc2.bias)
        return self.fc2(F.gelu(self.fc1(x), approximate="tanh"))

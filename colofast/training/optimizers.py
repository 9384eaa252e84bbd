"""Which optimiser takes which weight, and the moving average of the weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from colofast.options import LoopSettings
from colofast.training.muon import Muon

# What each keeps for a weight that has had a gradient.
_STATE = {AdamW: ("step", "exp_avg", "exp_avg_sq"), Muon: ("momentum_buffer",)}


def build_optimizers(model: nn.Module, settings: LoopSettings) -> list[Optimizer]:
    """Between them they hold each trainable weight once. Only matrices decay.

    The learning rate is a tensor beside the weights, so that a CUDA graph reads it afresh.
    """
    linear = {layer.weight for layer in model.modules() if isinstance(layer, nn.Linear)}
    for_muon = linear if settings.optimizer == "muon" else set()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    precision = torch.float64 if weights[0].is_cpu else torch.float32  # as the fused kernels take it
    rate, decay = weights[0].new_full((), settings.learning_rate, dtype=precision), settings.weight_decay
    optimizers: list[Optimizer] = []
    if rest := [weight for weight in weights if weight not in for_muon]:
        groups = [
            {"params": [weight for weight in rest if weight.ndim >= 2], "weight_decay": decay},
            {"params": [weight for weight in rest if weight.ndim < 2], "weight_decay": 0.0},
        ]
        optimizers.append(AdamW(groups, rate, settings.BETAS, fused=True))
    if matrices := [weight for weight in weights if weight in for_muon]:
        optimizers.append(Muon(matrices, rate, decay))
    return optimizers


def restore_optimizer_state(optimizer: Optimizer, weight: Tensor, name: str, state: Mapping[str, Tensor]) -> None:
    """Copies `state["<name>/<kind>"]` back for each kind of tensor that the optimiser keeps."""
    kinds = _STATE[type(optimizer)]
    if f"{name}/{kinds[0]}" not in state:  # the weight has had no gradient
        return
    for kind in kinds:
        stored = state[f"{name}/{kind}"]
        # A moment takes its weight's strides, as the fused kernels require.
        place = torch.empty_like(stored, device=weight.device) if kind == "step" else torch.empty_like(weight)
        optimizer.state[weight][kind] = place.copy_(stored)


class WeightAverage:
    """Its decay warms up as (1 + step) / (10 + step): a plain 0.9999 would leave a short run at its initial weights."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], decay: float) -> None:
        self.decay = decay
        self.weights = {name: parameter.detach().clone() for name, parameter in parameters.items()}
        self._parameters = parameters

    @torch.no_grad()
    def update(self, step: int) -> None:
        decay = min(self.decay, (1 + step) / (10 + step))
        torch._foreach_lerp_(list(self.weights.values()), list(self._parameters.values()), 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model holds the averaged weights inside this block. Nothing is copied."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for name, parameter in self._parameters.items():
            parameter.data, self.weights[name] = self.weights[name], parameter.data

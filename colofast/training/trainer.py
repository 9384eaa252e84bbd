"""A model in training, and the state that its steps change."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from accelerate import Accelerator
from torch import nn

from colofast.devices import half_dtype
from colofast.options import DTYPE_NAMES, LoopSettings
from colofast.training.eager_step import EagerStep
from colofast.training.examples.batches import Batch
from colofast.training.graphed_step import GraphedStep, has_graphs
from colofast.training.optimizers import WeightAverage, restore_optimizer_state

Loss = Callable[[Callable[..., torch.Tensor], Batch], torch.Tensor]
"""The mean over a batch, with no host sync. Its first argument is the model, wrapped for several processes."""


class Objective(NamedTuple):
    """What a model brings to the loop."""

    model: nn.Module  # parameters with `requires_grad` off are left alone
    loss: Loss
    save: Callable[[Path], None]  # writes the model as it is now, in place of an earlier one


def _compute_dtype(settings: LoopSettings, device: torch.device) -> torch.dtype:
    """The type of the activations. Weights, gradients and the optimiser's state are always fp32."""
    if settings.precision:
        return getattr(torch, DTYPE_NAMES[settings.precision])
    return half_dtype(device) if device.type == "cuda" else torch.float32


def _mixed_loss(
    loss: Loss, device: torch.device, dtype: torch.dtype, forward: Callable[..., torch.Tensor], batch: Batch
) -> torch.Tensor:
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        return loss(forward, batch)


class Trainer:
    """The optimisers, mixed precision and the weight average. Once under way, a step never waits for the device."""

    def __init__(self, objective: Objective, settings: LoopSettings, accelerator: Accelerator, device: torch.device):
        self.objective, self.settings, self.accelerator, self.device = objective, settings, accelerator, device
        self.dtype = _compute_dtype(settings, device)
        model = objective.model.to(device).train()
        self.parameters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.average = WeightAverage(self.parameters, settings.ema_decay)
        self._loss = partial(_mixed_loss, objective.loss, device, self.dtype)
        in_graph = settings.cuda_graph and accelerator.num_processes == 1 and has_graphs(device)
        self._step = (GraphedStep if in_graph else EagerStep)(model, self._loss, settings, accelerator, self.dtype)
        self.with_room = self._step.with_room
        self._optimizer_of = {
            weight: optimizer
            for optimizer in self._step.optimizers
            for group in optimizer.param_groups
            for weight in group["params"]
        }

    def step(self, batch: Batch, step: int) -> torch.Tensor:
        """Takes step number `step`, counted from 0, and returns its loss on the device.

        `batch` is this process's share, with the samples of each pass together.
        """
        loss = self._step(batch, step)
        self.average.update(step)  # outside any graph: torch's one call for all weights takes its decay from the host
        return loss

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """The model is ready to be judged inside this block: averaged weights, no dropout and no gradients."""
        self.objective.model.eval()
        try:
            with torch.no_grad(), self.average.applied():
                yield
        finally:
            self.objective.model.train()

    def evaluate(self, batches: Iterable[Batch]) -> float:
        """The mean loss of the averaged weights over the samples of every process's batches."""
        totals = torch.zeros(2, device=self.device)  # of the loss, and of the samples
        with self.averaged():
            for batch in batches:
                size = len(next(iter(batch.values())))
                totals[0] += self._loss(self.objective.model, batch) * size
                totals[1] += size
        loss, samples = self.accelerator.reduce(totals, "sum").tolist()
        return loss / samples

    def is_finite(self) -> bool:
        return bool(torch.stack([weight.isfinite().all() for weight in self.parameters.values()]).all())

    def state(self) -> dict[str, torch.Tensor]:
        """All that a resumed run needs, as named tensors."""
        state: dict[str, torch.Tensor] = {}
        for name, weight in self.parameters.items():
            moments = self._optimizer_of[weight].state.get(weight, {})
            tensors = {"weight": weight, "average": self.average.weights[name], **moments}
            state |= {f"{name}/{kind}": tensor.detach().contiguous() for kind, tensor in tensors.items()}
        if scaler := self._step.scaler.state_dict():
            state["loss_scale"] = torch.tensor([scaler["scale"], scaler["_growth_tracker"]], dtype=torch.float64)
        return state

    @torch.no_grad()
    def load_state(self, state: Mapping[str, torch.Tensor]) -> None:
        for name, weight in self.parameters.items():
            weight.copy_(state[f"{name}/weight"])
            self.average.weights[name].copy_(state[f"{name}/average"])
            restore_optimizer_state(self._optimizer_of[weight], weight, name, state)
        self._step.forget()
        scaler = self._step.scaler
        if "loss_scale" in state and scaler.is_enabled():
            scale, steps_since_change = state["loss_scale"].tolist()
            restored = {"scale": scale, "_growth_tracker": int(steps_since_change)}
            scaler.load_state_dict(scaler.state_dict() | restored)

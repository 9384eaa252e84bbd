"""One optimiser step, and the state that it changes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import torch
from accelerate import Accelerator
from torch import nn

from colofast.options import DTYPE_NAMES, LoopSettings
from colofast.training.examples.batches import Batch, SeedUse, torch_seed
from colofast.training.optimizers import WeightAverage, build_optimizers, restore_optimizer_state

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
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


class Trainer:
    """The optimisers, mixed precision and the weight average. A step never waits for the device."""

    def __init__(self, objective: Objective, settings: LoopSettings, accelerator: Accelerator, device: torch.device):
        self.objective, self.settings, self.accelerator, self.device = objective, settings, accelerator, device
        self.dtype = _compute_dtype(settings, device)
        model = objective.model.to(device).train()
        self.parameters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.forward = accelerator.prepare_model(model, device_placement=False)
        self.average = WeightAverage(self.parameters, settings.ema_decay)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.optimizers = build_optimizers(model, settings)
        self._groups = [(optimizer, group) for optimizer in self.optimizers for group in optimizer.param_groups]
        self._optimizer_of = {weight: optimizer for optimizer, group in self._groups for weight in group["params"]}

    def step(self, batch: Batch, step: int) -> torch.Tensor:
        """Takes step number `step`, counted from 0, and returns its loss on the device.

        `batch` is this process's share, with the samples of each pass together.
        """
        settings, accelerator, passes = self.settings, self.accelerator, self.settings.accumulation_steps
        for _, group in self._groups:
            group["lr"] = settings.learning_rate_at(step)
        parts = {key: tensor.chunk(passes) for key, tensor in batch.items()}
        losses = []
        for number in range(passes):
            # For a model with dropout of its own. A pass gets the same seed whichever process makes it.
            index = (step * accelerator.num_processes + accelerator.process_index) * passes + number
            torch.manual_seed(torch_seed(settings.seed, SeedUse.MODEL, index))
            with accelerator.no_sync(self.forward) if number < passes - 1 else nullcontext():
                loss = self._loss(self.forward, {key: chunks[number] for key, chunks in parts.items()})
                self.scaler.scale(loss / passes).backward()
            losses.append(loss.detach())
        if settings.max_grad_norm:
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self.parameters.values(), settings.max_grad_norm)
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        self.average.update(step)
        return torch.stack(losses).mean()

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
        if scaler := self.scaler.state_dict():
            state["loss_scale"] = torch.tensor([scaler["scale"], scaler["_growth_tracker"]], dtype=torch.float64)
        return state

    @torch.no_grad()
    def load_state(self, state: Mapping[str, torch.Tensor]) -> None:
        for name, weight in self.parameters.items():
            weight.copy_(state[f"{name}/weight"])
            self.average.weights[name].copy_(state[f"{name}/average"])
            restore_optimizer_state(self._optimizer_of[weight], weight, name, state)
        if "loss_scale" in state and self.scaler.is_enabled():
            scale, steps_since_change = state["loss_scale"].tolist()
            restored = {"scale": scale, "_growth_tracker": int(steps_since_change)}
            self.scaler.load_state_dict(self.scaler.state_dict() | restored)

    def _loss(self, forward: Callable[..., torch.Tensor], batch: Batch) -> torch.Tensor:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.objective.loss(forward, batch)

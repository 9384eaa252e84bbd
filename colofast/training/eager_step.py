"""One optimiser step, an operator at a time."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from colofast.options import LoopSettings
from colofast.training.examples.batches import Batch, SeedUse, torch_seed
from colofast.training.optimizers import build_optimizers

T = TypeVar("T")


class EagerStep:
    """The passes over a batch, then the optimisers' update. It never waits for the device.

    `loss` takes the model, wrapped for several processes, and a batch. It runs in `dtype`.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[nn.Module, Batch], Tensor],
        settings: LoopSettings,
        accelerator: Accelerator,
        dtype: torch.dtype,
    ) -> None:
        self.model, self.loss, self.settings, self.accelerator = model, loss, settings, accelerator
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.device = self.weights[0].device
        self.forward = accelerator.prepare_model(model, device_placement=False)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=dtype == torch.float16)
        self.optimizers = build_optimizers(model, settings)
        self.groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def __call__(self, batch: Batch, step: int) -> Tensor:
        return self._in_passes(self._run_pass, batch, step)

    def with_room(self, work: Callable[[], T]) -> T:
        """Does `work` between two steps, with the memory that a step takes if it needs that. It may be tried twice."""
        return work()

    def forget(self) -> None:
        """Call this when the optimisers' tensors have been replaced."""

    def _in_passes(self, run_pass: Callable[[Batch, int], Tensor], batch: Batch, step: int) -> Tensor:
        """All that depends on the step's number is set here, outside `run_pass`."""
        settings, accelerator, passes = self.settings, self.accelerator, self.settings.accumulation_steps
        self._set_learning_rate(settings.learning_rate_at(step))
        parts = {key: tensor.chunk(passes) for key, tensor in batch.items()}
        losses = []
        for number in range(passes):
            # For a model with dropout of its own. A pass gets the same seed whichever process makes it.
            index = (step * accelerator.num_processes + accelerator.process_index) * passes + number
            torch.manual_seed(torch_seed(settings.seed, SeedUse.MODEL, index))
            losses.append(run_pass({key: chunks[number] for key, chunks in parts.items()}, number))
        return torch.stack(losses).mean()

    def _set_learning_rate(self, rate: float) -> None:
        for group in self.groups:
            group["lr"].fill_(rate)

    def _run_pass(self, part: Batch, number: int) -> Tensor:
        """Adds to the gradients, and returns the loss. The last pass of a step also applies them."""
        passes = self.settings.accumulation_steps
        is_last = number == passes - 1
        with nullcontext() if is_last else self.accelerator.no_sync(self.forward):
            loss = self.loss(self.forward, part)
            self.scaler.scale(loss / passes).backward()
        if is_last:
            self._update()
        return loss.detach()

    def _update(self) -> None:
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        if self.settings.max_grad_norm:
            nn.utils.clip_grad_norm_(self.weights, self.settings.max_grad_norm)
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()

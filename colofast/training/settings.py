"""What the training loop needs to know, whatever the model."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch

OPTIMIZERS = ("adamw", "muon")
PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# The other counts may reach MOST_STEPS.
LIMITS = {"batch_size": 65_536, "accumulation_steps": 65_536, "validation_samples": 1_000_000, "sample_clips": 64}
LIMITS |= {"height": 4096, "width": 4096, "frames": 4096, "frame_interval": 10_000, "seed": 2**64}
MOST_STEPS = 10**10


@dataclass(frozen=True, kw_only=True)
class LoopSettings:
    steps: int = 10_000
    batch_size: int = 8  # over all processes and passes
    accumulation_steps: int = 1  # the passes that each process makes for a step
    optimizer: str = "adamw"  # "muon" takes the linear layers' matrices, and leaves the rest to AdamW
    learning_rate: float = 1e-4
    warmup_steps: int = 0
    decay_steps: int = 0  # the last steps, over which the learning rate falls to zero
    weight_decay: float = 0.0  # on matrices only
    max_grad_norm: float = 1.0  # 0 turns clipping off
    ema_decay: float = 0.9999
    precision: str | None = None  # None is bf16 on a GPU that has it, fp16 on an older one, and fp32 on a CPU
    seed: int = 0
    log_every: int = 50
    save_every: int = 1000
    validation_samples: int = 64  # drawn from the held-out clips at each checkpoint
    patience: int = 0  # checkpoints with no lower held-out loss before the run stops; 0 never does
    sample_every: int = 1000  # steps between sample clips in TensorBoard; 0 makes none
    sample_clips: int = 2

    BETAS: ClassVar = (0.9, 0.999)  # AdamW's; a model's recipe may have its own

    def __post_init__(self) -> None:
        self._require_at_least(1, "steps", "batch_size", "log_every", "save_every")
        self._require_at_least(1, "accumulation_steps", "validation_samples", "sample_clips")
        self._require_at_least(0, "patience", "sample_every")
        self._require_at_least(0, "learning_rate", "warmup_steps", "decay_steps")
        self._require_at_least(0, "weight_decay", "max_grad_norm", "seed")
        if self.optimizer not in OPTIMIZERS:
            raise ValueError(f"unknown optimizer {self.optimizer!r}; use {' or '.join(OPTIMIZERS)}")
        if not 0 <= self.ema_decay < 1:
            raise ValueError(f"ema_decay must be from 0 to below 1, got {self.ema_decay}")
        if self.precision not in (None, *PRECISIONS):
            raise ValueError(f"unknown precision {self.precision!r}; use {', '.join(PRECISIONS)}")

    def clips_per_pass(self, processes: int) -> int:
        size, left_over = divmod(self.batch_size, processes * self.accumulation_steps)
        if left_over:
            raise ValueError(
                f"the batch size, {self.batch_size}, counts the clips of a whole step, so it must be a multiple of "
                f"{processes} processes times {self.accumulation_steps} accumulation steps"
            )
        return size

    def learning_rate_at(self, step: int) -> float:
        """A linear rise, a plateau and a linear fall. Steps count from 0."""
        rise, fall = (step + 1) / max(self.warmup_steps, 1), (self.steps - step) / max(self.decay_steps, 1)
        return self.learning_rate * min(1.0, rise, fall if self.decay_steps else 1.0)

    def compute_dtype(self, device: torch.device) -> torch.dtype:
        """The type of the activations. Weights, gradients and the optimiser's state are always fp32."""
        if self.precision:
            return PRECISIONS[self.precision]
        if device.type != "cuda":
            return torch.float32
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16

    def _require_at_least(self, least: int, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and not least <= value < math.inf:
                raise ValueError(f"{name} must be {least} or more, got {value}")
            if value is not None and value > (most := LIMITS.get(name, MOST_STEPS)):
                raise ValueError(f"{name} must be at most {most:,}, got {value}")

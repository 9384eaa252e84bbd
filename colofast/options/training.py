"""What a run is asked to do."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

from colofast.options.declaring import Options, option
from colofast.options.reading import ReadingOptions

Precision = Literal["fp32", "bf16", "fp16"]
DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
changeable = partial(option, may_change=True)
_count = partial(changeable, least=1, most=10**10)
_amount = partial(changeable, least=0, most=10**10)


@dataclass(frozen=True, kw_only=True)
class LoopSettings(Options):
    """What the training loop needs to know, whatever the model."""

    steps: int = _count(10_000, "The step to stop at.")
    batch_size: int = _count(8, "Clips in a step, over all processes.", most=65_536)
    accumulation_steps: int = _count(1, "Parts that a process takes its share of a step in.", most=65_536)
    optimizer: Literal["adamw", "muon"] = option("adamw", "muon takes the linear layers, and AdamW the rest.")
    learning_rate: float = _amount(1e-4, "The highest learning rate.")
    warmup_steps: int = _amount(0, "Steps over which the learning rate rises.")
    decay_steps: int = _amount(0, "Last steps, over which the learning rate falls to 0.")
    weight_decay: float = _amount(0.0, "Decoupled decay, on matrices.")
    max_grad_norm: float = _amount(1.0, "Clip gradients to this norm; 0 does not.")
    ema_decay: float = _amount(0.9999, "Decay of the saved weight average, once warm.")
    precision: Precision | None = changeable(None, "Of the activations.", shown="bf16 on a GPU, fp32 on a CPU")
    cuda_graph: bool = changeable(True, "On one GPU, replay each step from a CUDA graph.")
    seed: int = option(0, "Seeds the weights, the order of clips and all noise.", least=0, most=2**64)
    log_every: int = _count(50, "Steps between rows of log.csv.")
    save_every: int = _count(1000, "Steps between checkpoints.")
    validation_samples: int = _count(64, "Held-out samples scored at each checkpoint.", most=1_000_000)
    patience: int = _amount(0, "Stop after this many checkpoints with no gain; 0 never does.")
    sample_every: int = _amount(1000, "Steps between TensorBoard's clips; 0 makes none.")
    sample_clips: int = _count(2, "How many of those.", most=64)

    BETAS: ClassVar = (0.9, 0.999)  # AdamW's; a model's recipe may have its own

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ema_decay >= 1:
            raise ValueError(f"ema_decay must be below 1, not {self.ema_decay}")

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


@dataclass(frozen=True, kw_only=True)
class Recipe(LoopSettings, ReadingOptions):
    """Each model adds its own fields. None stands for the value that the preset or the initial model has."""

    preset: str | None = None
    init: str | None = option(None, "Start from a run or a model folder.")
    height: int | None = option(None, shown="--init's, else 128x128")
    frames: int | None = option(None, shown="--init's, else 16")
    reads_as_before: bool = False  # with the groups and classes of release 0.2, which began the run
    balance: bool = option(False, "Draw every class equally often.")
    epochs: float | None = _amount(None, "Passes over the clips, in place of --steps.")
    holdout: float | None = option(None, "Share of groups to hold out.", shown="the split column, else 0.1")
    gradient_checkpointing: bool = changeable(False, "Recompute activations, to save memory.")

    MODEL_OPTIONS: ClassVar[tuple[str, ...]] = ()  # the fields that `ModelSpec.options` adds for the configuration

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epochs == 0:
            raise ValueError("epochs must be more than 0")
        if self.preset and self.init:
            raise ValueError("--init brings its own architecture; leave out --preset")

    @property
    def model_options(self) -> dict[str, Any]:
        """Those that were given, to put over a preset's or an initial model's configuration."""
        return {name: value for name in self.MODEL_OPTIONS if (value := getattr(self, name)) is not None}

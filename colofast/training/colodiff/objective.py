"""ColoDiff's training examples and its loss: Eq. 7 of the paper, or the same on v or the clean latents."""

from collections.abc import Callable

import numpy as np
import torch

from colofast.models import ColoDiffConfig, FrameCodec
from colofast.sampling import TRAIN_STEPS, NoiseSchedule
from colofast.training.examples.batches import Batch, Example
from colofast.training.examples.clips import EncodedClips
from colofast.training.examples.windows import Windows, drop_labels, training_indices


def encode_posterior(codec: FrameCodec, frames: np.ndarray) -> np.ndarray:
    """uint8 (F, H, W, 3) -> fp16 (F, 2, C, h, w): the mean and the deviation, so that every use draws afresh."""
    return torch.stack(codec.encode(torch.from_numpy(frames)), dim=1).half().cpu().numpy()


class ColoDiffExamples(Windows):
    def __init__(self, clips: EncodedClips, config: ColoDiffConfig) -> None:
        super().__init__(clips, config.frames)
        self.config = config

    def draw(self, position: int, rng: np.random.Generator) -> Example:
        config = self.config
        clip, posterior = self.window(position, rng)
        labels = training_indices(clip.labels, config.attributes)
        mean, deviation = posterior.astype(np.float32).swapaxes(0, 1)
        longest_context = min(config.max_context_frames, config.frames - 1)
        has_context = longest_context > 0 and rng.random() < config.context_share
        context_frames = rng.integers(1, longest_context + 1) if has_context else 0
        return {
            "clean": mean + deviation * rng.standard_normal(mean.shape, np.float32),  # (F, C, h, w)
            "noise": rng.standard_normal(mean.shape, np.float32),
            "timestep": np.array(rng.integers(TRAIN_STEPS), np.int64),
            "is_context": np.arange(config.frames) < context_frames,  # (F,)
            "labels": drop_labels(labels, config.null_labels, config.label_dropout, rng),  # (attributes,)
            "context_timestep": np.array(rng.integers(config.context_noise + 1), np.int64),
        }


def denoising_loss(config: ColoDiffConfig, forward: Callable[..., torch.Tensor], batch: Batch) -> torch.Tensor:
    """Context frames go in at a timestep of their own, clean if that is 0, and are left out of the mean."""
    schedule = NoiseSchedule(config.prediction)
    clean, noise, timestep, is_context = (batch[key] for key in ("clean", "noise", "timestep", "is_context"))
    per_frame = torch.where(is_context, batch["context_timestep"][:, None], timestep[:, None])  # (B, F)
    is_clean = (is_context & (per_frame == 0))[:, :, None, None, None]
    noisy = torch.where(is_clean, clean, schedule.add_noise(clean, noise, per_frame))
    scored = ~is_context
    timesteps = per_frame if config.context_share else timestep
    prediction = forward(noisy, timesteps, batch["labels"])[:, :, : clean.shape[2]]  # less a learned variance
    error = (prediction.float() - schedule.target(clean, noise, timestep)).square().mean((2, 3, 4))
    return ((error * scored).sum(1) / scored.sum(1) * schedule.loss_weight(timestep)).mean()

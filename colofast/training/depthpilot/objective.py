"""DepthPilot's training examples and its loss, which is SVD's own."""

from collections.abc import Callable

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from colofast.data.depth import normalise_depth
from colofast.models import DepthPilotConfig
from colofast.models.depthpilot.model import added_time_ids
from colofast.sampling.euler import input_scale, timestep_of, velocity
from colofast.training.examples.batches import Batch, Example
from colofast.training.examples.clips import EncodedClips
from colofast.training.examples.windows import Windows

LOG_SIGMA_MEAN, LOG_SIGMA_DEVIATION = 0.7, 1.6


class DepthPilotExamples(Windows):
    """A window's first frame is its reference. Its depth is normalised on its own, as a generated clip's is."""

    def __init__(self, clips: EncodedClips, config: DepthPilotConfig, fps: float) -> None:
        super().__init__(clips, config.frames)
        self.config = config
        self._time_ids = np.array(added_time_ids(fps), np.float32)

    def draw(self, position: int, rng: np.random.Generator) -> Example:
        _, records = self.window(position, rng)
        mean, deviation = records["posterior"].astype(np.float32).swapaxes(0, 1)
        kept = np.float32(rng.random() >= self.config.image_dropout)  # the null reference is zeros
        example = {
            "clean": mean + deviation * rng.standard_normal(mean.shape, np.float32),  # (F, C, h, w)
            "noise": rng.standard_normal(mean.shape, np.float32),
            "sigma": np.array(rng.lognormal(LOG_SIGMA_MEAN, LOG_SIGMA_DEVIATION), np.float32),
            "embedding": records["embedding"][:1] * kept,  # (1, width)
            "time_ids": self._time_ids,
        }
        if self.config.pda:
            example["depth"] = normalise_depth(records["depth"])  # (F, H, W)
        if self.config.reference_latent:
            example["reference"] = records["reference"][0] * kept  # (C, h, w)
        return example


def denoising_loss(forward: Callable[..., Tensor], batch: Batch) -> Tensor:
    clean, noise, sigma = batch["clean"], batch["noise"], batch["sigma"][:, None, None, None, None]
    conditions = batch["embedding"], batch["time_ids"], batch.get("depth"), batch.get("reference")
    prediction = forward((clean + sigma * noise) * input_scale(sigma), timestep_of(batch["sigma"]), *conditions)
    return F.mse_loss(prediction.float(), velocity(clean, noise, sigma))

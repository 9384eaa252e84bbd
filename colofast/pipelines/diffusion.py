"""What the two diffusion pipelines share: a VAE, and so the sizes that a call may ask for."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from colofast.models import FrameCodec
from colofast.options import MAX_FRAMES
from colofast.pipelines.base import Pipeline, check_clip_count
from colofast.specs import latent_size

# (pipeline, step index, timestep, {"latents": ...}); it may return a dictionary with new latents.
Callback = Callable[[Any, int, int, dict[str, Tensor]], Mapping[str, Tensor] | None]


class DiffusionPipeline(Pipeline):
    """On a GPU, with `cuda_graphs`, each denoising pass and each decoded chunk replays a CUDA graph."""

    codec: FrameCodec
    cuda_graphs: bool

    def clip_size(
        self,
        frames: int | None = None,
        height: int | None = None,
        width: int | None = None,
        latents: Tensor | None = None,
    ) -> tuple[int, int, int]:
        """(frames, height, width). What is None is that of `latents`, or else the model's own."""
        config, scale = self.model.config, self.codec.downscale
        own_frames, (rows, columns) = config.frames, config.latent_size
        if latents is not None and latents.ndim == 5:
            _, own_frames, _, rows, columns = latents.shape
        frames = own_frames if frames is None else frames
        if not 1 <= frames <= MAX_FRAMES:
            raise ValueError(f"the number of frames must be from 1 to {MAX_FRAMES}, not {frames}")
        size = rows * scale if height is None else height, columns * scale if width is None else width
        latent_size(*size, scale, config.patch_size)
        return frames, *size

    def latent_shape(self, clips: int, size: tuple[int, int, int], latents: Tensor | None = None) -> tuple[int, ...]:
        """For clips of a `clip_size`. Raises unless `latents` have that shape."""
        check_clip_count(clips, *size)
        shape = (clips, size[0], self.codec.channels, *(side // self.codec.downscale for side in size[1:]))
        if latents is not None and latents.shape != shape:
            raise ValueError(f"latents must be shaped {shape}, not {tuple(latents.shape)}")
        return shape

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """The state that sampling runs in. A caller's autocast would freeze into the graphs."""
        try:
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                yield
        except torch.OutOfMemoryError as error:
            advice = "lower height and width, the number of frames or num_clips, or set guidance_scale to 1"
            error.args = (f"out of memory on the GPU; {advice}. {error}",)
            raise

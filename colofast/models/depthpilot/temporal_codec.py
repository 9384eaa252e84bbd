"""SVD's autoencoder, whose decoder looks across frames."""

from pathlib import Path
from typing import Any

from torch import Tensor

from colofast.models.codec import CHUNK_PIXELS_GPU, FrameCodec
from colofast.models.pretrained import load_part, recorded_name

# Pixels decoded at once, on any device, because chunks change the result. 16 frames of 640x512 fit.
CHUNK_PIXELS = 2 * CHUNK_PIXELS_GPU


class TemporalCodec(FrameCodec):
    """A frozen `AutoencoderKLTemporalDecoder`. It encodes each frame alone; what it decodes must be one clip."""

    @classmethod
    def load(cls, name: str | Path) -> "TemporalCodec":  # type: ignore[override]
        """The VAE of an SVD pipeline's folder or Hub id."""
        from diffusers import AutoencoderKLTemporalDecoder

        vae: Any = load_part(AutoencoderKLTemporalDecoder, name, "vae", "SVD VAE")
        return cls(vae, recorded_name(name))

    def _images(self, unscaled: Tensor) -> Tensor:
        return self.vae.decode(unscaled.to(self.vae.dtype), num_frames=len(unscaled)).sample

    def split(self, latents: Tensor) -> tuple[Tensor, ...]:
        return latents.split(max(CHUNK_PIXELS // (latents.shape[-2] * latents.shape[-1] * self.downscale**2), 1))

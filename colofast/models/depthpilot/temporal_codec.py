"""SVD's autoencoder, whose decoder looks across frames."""

import warnings
from pathlib import Path
from typing import Any

from torch import Tensor

from colofast.models.chunks import fitting_pixels
from colofast.models.codec import FrameCodec
from colofast.models.pretrained import load_part, recorded_name

# Pixels decoded at once. Chunks change the result, so this is the same on every device that has room for it.
CHUNK_PIXELS = 16 * 640 * 512
_SHARE = 2 / 3  # of the free memory: this decoder holds up to half as much again for each pixel as the SD VAE's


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
        frame_pixels = latents.shape[-2] * latents.shape[-1] * self.downscale**2
        frames = wanted = max(min(CHUNK_PIXELS // frame_pixels, len(latents)), 1)
        if self.device.type == "cuda":
            frames = max(fitting_pixels(self, wanted * frame_pixels, _SHARE) // frame_pixels, 1)
        if frames < wanted:
            warnings.warn(
                f"the GPU has room to decode {frames} of {wanted} frames at a time; SVD's decoder looks across "
                "frames, so the video differs a little from a larger card's, and may flicker where chunks meet",
                stacklevel=1,
            )
        return latents.split(frames)

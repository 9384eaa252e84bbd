"""Frames to latents and back, through diffusers' autoencoder made fast by `patch`, or as plain pixels."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from colofast import ops
from colofast.models.checks import check_finite
from colofast.models.chunks import chunk_pixels
from colofast.models.pretrained import load_part, recorded_name
from colofast.ops.backend import capability
from colofast.patching import patch
from colofast.specs import DEFAULT_VAE

logger = logging.getLogger(__name__)

NO_VAE = "none"


def _as_images(frames: Tensor, device: torch.device) -> Tensor:
    """uint8 (N, H, W, 3) -> fp32 (N, 3, H, W) in [-1, 1]."""
    return frames.to(device).permute(0, 3, 1, 2).float() / 127.5 - 1


def with_channels_last(model: Any, wanted: bool = True) -> Any:
    """Patched convolutions run channels-last, and would otherwise lay their weights out again on each call."""
    layout = torch.channels_last if wanted else torch.contiguous_format
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.to(memory_format=layout)  # type: ignore[call-overload]
    return model


def laid_out_for_its_device(vae: Any) -> Any:
    """Before sm_80 a patched `AutoencoderKL` runs diffusers' own code, which copies channels-last images to and fro."""
    weight = next(vae.parameters(), None)
    return with_channels_last(vae, weight is None or not weight.is_cuda or capability(weight.device) >= (8, 0))


class FrameCodec(nn.Module):
    """A frozen `AutoencoderKL`, applied to each frame. `name` is the folder or Hub id that checkpoints record."""

    def __init__(self, vae: Any, name: str) -> None:
        super().__init__()
        patch(vae)
        self.vae = laid_out_for_its_device(vae.eval().requires_grad_(False))
        self.name = name
        self.channels: int = vae.config.latent_channels
        self.downscale: int = 2 ** (len(vae.config.block_out_channels) - 1)
        self._scale: float = vae.config.scaling_factor
        self._shift: float = vae.config.get("shift_factor") or 0.0
        # What changes the latents besides the weights.
        self.settings = list(map(vae.config.get, ("scaling_factor", "shift_factor", "act_fn", "norm_num_groups")))

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        return laid_out_for_its_device(super()._apply(*args, **kwargs))  # every move goes through here

    @property
    def device(self) -> torch.device:
        return self.vae.device

    @property
    def is_half(self) -> bool:
        return next(self.parameters()).dtype == torch.float16

    def widened(self) -> Self:
        """Itself, in fp32 from now on. Some VAEs, such as SDXL's, have activations past the range of fp16."""
        if self.is_half:
            logger.info("The VAE %s overflows fp16, so it runs in fp32", self.name)
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)  # another stream may still be reading the weights
            self.float()
        return self

    @contextmanager
    def upcast_encoder(self) -> Iterator[None]:
        """Inside it, an fp16 VAE that has `force_upcast` encodes in fp32, as in diffusers' pipelines.

        The fp16 weights come back to the addresses that they had, so graphs of the decoder stay good.
        """
        upcasts = self.name != NO_VAE and self.is_half and self.vae.config.force_upcast
        parts = (self.vae.encoder, self.vae.quant_conv) if upcasts else ()
        halves = [(weight, weight.data) for part in parts if part is not None for weight in part.parameters()]
        try:
            for weight, half in halves:
                weight.data = half.float()
            yield
        finally:
            for weight, half in halves:
                weight.data = half

    @classmethod
    def load(cls, name: str | Path = DEFAULT_VAE) -> "FrameCodec":
        """From a folder or a Hub id. The name "none" gives the `PixelCodec`."""
        if name == NO_VAE:
            return PixelCodec()
        from diffusers import AutoencoderKL

        name = recorded_name(name)
        return cls(load_part(AutoencoderKL, name, "", "VAE"), name)

    def chunk_frames(self, height: int, width: int) -> int:
        """How many frames of this size to take at once, so that memory does not grow with their number."""
        return max(chunk_pixels(self) // (height * width), 1)

    @torch.no_grad()
    def encode(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """uint8 (N, H, W, 3) -> the scaled posterior's mean and standard deviation, (N, channels, h, w) in fp32."""
        means, deviations, finite = [], [], []
        for chunk in torch.as_tensor(frames).split(self.chunk_frames(*frames.shape[1:3])):
            posterior = self.vae.encode(_as_images(chunk, self.device).to(self.vae.dtype)).latent_dist
            finite.append(posterior.parameters.isfinite().all())  # `logvar` is clamped, which hides infinity
            means.append((posterior.mean.float() - self._shift) * self._scale)
            deviations.append((posterior.logvar.float() / 2).exp() * self._scale)
        if not all(finite) and self.is_half:
            return self.widened().encode(frames)
        self.check_finite(finite, "encoding")
        return torch.cat(means).contiguous(), torch.cat(deviations).contiguous()

    def unscale(self, latents: Tensor) -> Tensor:
        """Latents as the autoencoder itself has them, in fp32."""
        return latents.float() / self._scale + self._shift

    def forward(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """One chunk of `decode`, and a flag for `check_finite`. No host round trip, so a CUDA graph can hold it."""
        images = self._images(self.unscale(latents.to(self.device)))
        return ops.to_uint8_frames(images), images.isfinite().all()

    def _images(self, unscaled: Tensor) -> Tensor:
        return self.vae.decode(unscaled.to(self.vae.dtype)).sample

    def check_finite(self, flags: Iterable[Tensor], work: str = "decoding") -> None:
        """Raise unless every chunk was finite. This waits for flags that are on a GPU."""
        check_finite(all(flags), work, f"the VAE {self.name!r}")

    def split(self, latents: Tensor) -> tuple[Tensor, ...]:
        return latents.split(self.chunk_frames(*(side * self.downscale for side in latents.shape[-2:])))

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """Scaled latents (N, channels, h, w) -> uint8 (N, H, W, 3)."""
        frames, finite = zip(*map(self, self.split(latents)), strict=True)
        if not all(finite) and self.is_half:
            return self.widened().decode(latents)
        self.check_finite(finite)
        return torch.cat(frames)


class PixelCodec(FrameCodec):
    """No autoencoder: the latents are the pixels, in [-1, 1]. For small frames, where a VAE costs more than a model."""

    def __init__(self) -> None:
        nn.Module.__init__(self)
        self.name, self.channels, self.downscale, self.settings = NO_VAE, 3, 1, []
        self._scale, self._shift = 1.0, 0.0
        self.place = nn.Parameter(torch.zeros(()), requires_grad=False)  # follows `.to`, so that there is a device

    @property
    def device(self) -> torch.device:
        return self.place.device

    def encode(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        images = _as_images(torch.as_tensor(frames), self.device).contiguous()
        self.check_finite([images.isfinite().all()], "encoding")
        return images, torch.zeros_like(images)

    def _images(self, unscaled: Tensor) -> Tensor:
        return unscaled

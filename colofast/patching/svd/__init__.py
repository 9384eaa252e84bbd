"""Stable Video Diffusion's UNet and temporal decoder. This imports diffusers."""

from colofast.patching.clip_cache import ClipCache
from colofast.patching.svd.unet import block_widths, run_unet

__all__ = ["ClipCache", "block_widths", "run_unet"]

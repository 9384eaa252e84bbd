"""Speed up a model that you already have. This one is a small diffusers VAE, so it needs `colofast[models]`."""

import torch
from diffusers import AutoencoderKL

import colofast

vae = AutoencoderKL(block_out_channels=(64,)).eval()  # or AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse")
latents = torch.randn(1, 4, 32, 32)

# First see what patching would do to the results, the time and the memory. This leaves the model as it is.
comparison = colofast.compare(vae.decoder, latents)
print(comparison)

# Then patch it in place, and use it as before.
report = colofast.patch(vae)
with torch.no_grad():
    images = vae.decode(latents).sample
print(f"Swapped {len(report.swapped)} layers, and decoded {tuple(images.shape)}")

"""Stable Diffusion's autoencoder as diffusers ships it, with random weights."""

import torch
from diffusers import AutoencoderKL

DECODER_FLOPS_PER_PIXEL = 43e12 / (16 * 512 * 640)  # as diffusers writes it, at 640x512


def random_vae(small: bool) -> AutoencoderKL:
    """The architecture of ``stabilityai/sd-vae-ft-mse`` in fp32 on the CPU, frozen, with the same weights every time.

    ``small`` narrows it for a rehearsal on a CPU; the latents keep their 4 channels and their eighth of the size.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        vae = AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(16, 16, 32, 32) if small else (128, 256, 512, 512),
            layers_per_block=1 if small else 2,
            norm_num_groups=8 if small else 32,
            sample_size=256,
        )
        for module in vae.modules():
            if isinstance(module, torch.nn.GroupNorm):  # fresh ones and zeros would hide a norm that ignores them
                torch.nn.init.normal_(module.weight, mean=1.0, std=0.1)
                torch.nn.init.normal_(module.bias, std=0.1)
    return vae.eval().requires_grad_(False)

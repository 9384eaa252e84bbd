"""Synthetic clips, and a tiny random VAE, for the tests of data, training and the command line."""

import numpy as np
import pytest
import torch
from PIL import Image


def flat_clip(frames, colour=(200, 60, 30), height=16, width=16):
    """One colour, whose green rises by 10 a frame."""
    clip = np.empty((frames, height, width, 3), np.uint8)
    clip[:] = colour
    clip[..., 1] += (10 * np.arange(frames)).astype(np.uint8)[:, None, None]
    return clip


def write_frames(folder, frames):
    folder.mkdir(parents=True, exist_ok=True)
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(folder / f"{number}.png")
    return folder


def write_class_folders(root, clips_per_class=2, frames=5):
    for number in range(clips_per_class):
        write_frames(root / "polyp" / f"p{number}", flat_clip(frames, (250 - number, 0, 0)))
        write_frames(root / "normal" / f"n{number}", flat_clip(frames, (0, 0, 250 - number)))
    return root


def write_tiny_vae(folder, seed=0):
    """Halves height and width."""
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(seed)
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(8, 8),
        norm_num_groups=2,
        scaling_factor=4.0,
    )
    with torch.no_grad():
        vae.quant_conv.bias[4:] = -12  # a narrow posterior, as a trained VAE has
    vae.save_pretrained(folder)
    return folder


def files_in(folder):
    """Every file's bytes by relative name, hidden ones too."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

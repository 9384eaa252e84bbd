"""Spatiotemporal grid-frame patterning: a clip as one mosaic, and so as one image's tokens.

Frame f is cell (f div n, f mod n) of an n x n mosaic. Its tokens are in raster order, which runs across frames.
"""

import torch
from torch import Tensor

from colofast import ops
from colofast.models.checks import check_finite
from colofast.models.tokenizer.model import VQTokenizer
from colofast.specs.endogen import EndoGenConfig, cells_per_side


def pack_frames(clips: Tensor) -> Tensor:
    """Lays each clip's frames out as one square mosaic, row by row.

    Args:
        clips: (B, n², H, W, C).

    Returns:
        (B, n × H, n × W, C).

    Example:
        >>> pack_frames(torch.zeros(1, 4, 8, 8, 3)).shape
        torch.Size([1, 16, 16, 3])
    """
    side = cells_per_side(clips.shape[1])
    return clips.unflatten(1, (side, side)).transpose(2, 3).flatten(3, 4).flatten(1, 2)


def unpack_frames(mosaics: Tensor, frames: int) -> Tensor:
    """Cuts mosaics back into frames.

    Args:
        mosaics: (B, n × H, n × W, C).
        frames: n², the number of frames in each.

    Returns:
        (B, n², H, W, C).

    Example:
        >>> unpack_frames(torch.zeros(1, 16, 16, 3), frames=4).shape
        torch.Size([1, 4, 8, 8, 3])
    """
    side = cells_per_side(frames)
    if mosaics.shape[1] % side or mosaics.shape[2] % side:
        raise ValueError(f"a mosaic of {mosaics.shape[2]}x{mosaics.shape[1]} does not split into {side}x{side} frames")
    return mosaics.unflatten(2, (side, -1)).unflatten(1, (side, -1)).transpose(2, 3).flatten(1, 2)


def check_tokenizer(config: EndoGenConfig, tokenizer: VQTokenizer, name: str) -> None:
    """Raise unless the tokenizer's tokens are those that a model of `config` predicts."""
    own = tokenizer.config
    if (own.vocab_size, own.downscale) != (config.vocab_size, config.downscale):
        reason = (
            f"it has {own.vocab_size} codes, each for {own.downscale}x{own.downscale} pixels, and the model needs "
            f"{config.vocab_size}, each for {config.downscale}x{config.downscale}"
        )
    elif config.codebook and config.codebook != tokenizer.codebook_digest():
        reason = "its codebook is not the one that the model was trained on; it may have been trained further since"
    else:
        return
    raise ValueError(f"the tokenizer {name} does not fit the model: {reason}. Name the model's own with --tokenizer")


def encode_clips(clips: Tensor, config: EndoGenConfig, tokenizer: VQTokenizer) -> Tensor:
    """uint8 (B, frames, size, size, 3) -> (B, tokens), in the order that the model predicts them."""
    shape = (config.frames, config.frame_size, config.frame_size, 3)
    if clips.shape[1:] != shape or clips.dtype != torch.uint8:
        raise ValueError(f"clips must be uint8 and each shaped {shape}, and got {clips.dtype} {tuple(clips.shape)}")
    pictures = pack_frames(clips) if config.sgp else clips.flatten(0, 1)
    return tokenizer.encode(pictures.to(tokenizer.device).permute(0, 3, 1, 2) / 127.5 - 1).view(-1, config.tokens)


def decode_pictures(tokens: Tensor, tokenizer: VQTokenizer) -> Tensor:
    """(B, h, w) -> uint8 (B, H, W, 3)."""
    images = tokenizer.decode(tokens)
    check_finite(images.isfinite().all(), "decoding", "the tokenizer")
    return ops.to_uint8_frames(images)


def decode_clips(tokens: Tensor, config: EndoGenConfig, tokenizer: VQTokenizer) -> Tensor:
    """(B, tokens) -> uint8 (B, frames, size, size, 3), on the host."""
    if tokens.shape[1:] != (config.tokens,):
        raise ValueError(f"tokens must be shaped (clips, {config.tokens}), and got {tuple(tokens.shape)}")
    size = config.frame_size
    side = config.grid_size if config.sgp else size // config.downscale
    video = torch.empty((len(tokens), config.frames, size, size, 3), dtype=torch.uint8, device="cpu")
    at_once = tokenizer.images_at_once(config.frames * size, size)
    for part, destination in zip(tokens.split(at_once), video.split(at_once), strict=True):
        pictures = decode_pictures(part.reshape(-1, side, side), tokenizer)
        destination.copy_(unpack_frames(pictures, config.frames) if config.sgp else pictures.view(destination.shape))
    return video

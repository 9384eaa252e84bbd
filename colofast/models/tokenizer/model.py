"""LlamaGen's VQ tokenizer: images in [-1, 1] to a grid of codebook indices, and back."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count, takewhile
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from colofast.models.base import Model
from colofast.models.checks import check_indices
from colofast.models.chunks import chunk_pixels
from colofast.models.tokenizer.blocks import Coder
from colofast.specs.tokenizer import VQTokenizerConfig

COMMITMENT = 0.25  # the weight of the loss that draws the encoder's vectors to their codes
# The weight of the loss that spreads those vectors over the codebook's sphere. They start close together, and without
# it the commitment loss soon holds them all on one code.
SPREAD = 0.1
_SCORES_AT_ONCE = 2**25


@contextmanager
def _exact_convolutions() -> Iterator[None]:
    """cuDNN takes fp32 as TF32 by default, which would pick other codes."""
    setting: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, setting.fp32_precision = setting.fp32_precision, "ieee"
    try:
        yield
    finally:
        setting.fp32_precision = before


class Codebook(nn.Module):
    """Codes and vectors are compared at unit length, always in fp32: half precision would pick other codes."""

    def __init__(self, vocab_size: int, code_dim: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, code_dim)
        nn.init.normal_(self.embedding.weight, std=code_dim**-0.5)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(lambda x: moved if (moved := fn(x)).dtype == x.dtype else x.to(moved.device), recurse)

    def forward(self, tokens: Tensor) -> Tensor:
        return F.normalize(self.embedding(tokens), dim=-1)

    @torch.no_grad()
    def nearest(self, vectors: Tensor) -> Tensor:
        """(..., code_dim) -> (...). Between unit vectors, the nearest has the largest product."""
        codes = F.normalize(self.embedding.weight, dim=-1)
        parts = vectors.flatten(0, -2).split(max(_SCORES_AT_ONCE // len(codes), 1))
        with torch.autocast(vectors.device.type, enabled=False):
            return torch.cat([(part @ codes.T).argmax(1) for part in parts]).view(vectors.shape[:-1])


def _unevenness(vectors: Tensor) -> Tensor:
    """How far the second moments of (N, dim) unit vectors are from those of an even spread."""
    count, dim = vectors.shape
    with torch.autocast(vectors.device.type, enabled=False):
        return (vectors.T @ vectors / count - torch.eye(dim, device=vectors.device) / dim).square().sum()


class VQTokenizer(Model):
    """Images to tokens and back.

    Example:
        >>> tokenizer = VQTokenizer(VQTokenizerConfig.preset("tiny"))
        >>> tokenizer.encode(torch.zeros(1, 3, 64, 64)).shape
        torch.Size([1, 4, 4])
    """

    config: VQTokenizerConfig

    def __init__(self, config: VQTokenizerConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder, self.decoder = Coder(config, decodes=False), Coder(config, decodes=True)
        self.quantize = Codebook(config.vocab_size, config.code_dim)
        self.quant_conv = nn.Conv2d(config.latent_channels, config.code_dim, 1)
        self.post_quant_conv = nn.Conv2d(config.code_dim, config.latent_channels, 1)
        for name, weight in self.named_parameters():  # each block starts as the identity, which learns sooner
            if name.endswith(("bias", "conv2.weight", "proj_out.weight", "decoder.conv_out.weight")):
                nn.init.zeros_(weight)

    @property
    def device(self) -> torch.device:
        return self.quant_conv.weight.device

    def codebook_digest(self) -> str:
        """Says what the tokens mean, whatever the device and the precision."""
        return hashlib.sha256(self.quantize.embedding.weight.detach().cpu().numpy().tobytes()).hexdigest()

    def images_at_once(self, height: int, width: int) -> int:
        """How many images of this size to take together, so that memory does not grow with their number."""
        return max(chunk_pixels(self) // (height * width), 1)

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        """Finds the nearest code for each square of `config.downscale` pixels.

        Args:
            images: (B, 3, H, W) in [-1, 1], with sides that are multiples of `config.downscale`.

        Returns:
            int64 (B, H / downscale, W / downscale).
        """
        self._check_images(images)
        if len(images) == 0:
            grid = (side // self.config.downscale for side in images.shape[2:])
            return torch.empty((0, *grid), dtype=torch.long, device=self.device)
        tokens = []
        for part in images.split(self.images_at_once(*images.shape[2:])):
            with _exact_convolutions():
                vectors = self._vectors(part)
            if not vectors.isfinite().all():  # an index would hide it
                raise ValueError("encoding gave NaN or infinity: the images hold some, or the tokenizer overflows")
            tokens.append(self.quantize.nearest(vectors))
        return torch.cat(tokens)

    @torch.no_grad()
    def decode(self, tokens: Tensor) -> Tensor:
        """Draws the images that grids of tokens stand for.

        Args:
            tokens: Codebook indices, (B, h, w).

        Returns:
            (B, 3, h × downscale, w × downscale), near [-1, 1] and not clamped.
        """
        if tokens.ndim != 3 or 0 in tokens.shape[1:]:
            raise ValueError(f"tokens must be shaped (batch, rows, columns), and got {tuple(tokens.shape)}")
        check_indices("tokens", tokens, self.config.vocab_size)
        size = [side * self.config.downscale for side in tokens.shape[1:]]
        if len(tokens) == 0:
            return self.post_quant_conv.weight.new_empty((0, 3, *size))
        parts = tokens.to(self.device, torch.long).split(self.images_at_once(*size))
        return torch.cat([self._images(self.quantize(part)) for part in parts])

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """For training: the images after a round trip, and the codebook's loss."""
        self._check_images(images)
        vectors = self._vectors(images)
        codes = self.quantize(self.quantize.nearest(vectors))
        loss = F.mse_loss(codes, vectors.detach()) + COMMITMENT * F.mse_loss(vectors, codes.detach())
        loss = loss + SPREAD * _unevenness(vectors.flatten(0, 2))
        return self._images(vectors + (codes - vectors).detach()), loss  # the gradient passes straight through

    def _vectors(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) -> fp32 (B, h, w, code_dim), of unit length."""
        patches = F.pixel_unshuffle(images.to(self.quant_conv.weight), self.config.patch_size)
        return F.normalize(self.quant_conv(self.encoder(patches)).permute(0, 2, 3, 1).float(), dim=-1)

    def _images(self, codes: Tensor) -> Tensor:
        latents = self.post_quant_conv(codes.permute(0, 3, 1, 2).to(self.post_quant_conv.weight.dtype))
        return F.pixel_shuffle(self.decoder(latents), self.config.patch_size)

    def _check_images(self, images: Tensor) -> None:
        step, shape = self.config.downscale, tuple(images.shape)
        fits = images.ndim == 4 and shape[1] == 3 and all(side > 0 and side % step == 0 for side in shape[2:])
        if not (fits and images.is_floating_point()):
            raise ValueError(
                f"images must be floating point in [-1, 1] and (batch, 3, height, width) with sides that are "
                f"multiples of {step}, and got {images.dtype} {shape}"
            )

    @classmethod
    def from_released(cls, weights: Mapping[str, Tensor], **fields: Any) -> Self:
        """The sizes are read from the shapes of LlamaGen's tensors."""

        def each(pattern: str) -> list[Tensor]:
            names = (f"encoder.conv_blocks.{pattern.format(index)}.conv1.weight" for index in count())
            return [weights[name] for name in takewhile(weights.__contains__, names)]

        try:
            vocab_size, code_dim = weights["quantize.embedding.weight"].shape
            latent_channels = len(weights["encoder.conv_out.weight"])
        except KeyError as error:
            raise ValueError(f"it is not a LlamaGen tokenizer: it has no {error}") from error
        sizes = tuple(map(len, each("{}.res.0"))), len(each("0.res.{}")), latent_channels, vocab_size, code_dim
        used = {name: value for name, value in weights.items() if name != "quantize.codebook_used"}
        return cls.from_weights(VQTokenizerConfig(*sizes, **fields), used)

    @classmethod
    def from_checkpoint(cls, path: str | Path) -> Self:
        """Import LlamaGen's `vq_ds16_c2i.pt`, or a file like it, in fp32."""
        return cls.from_file(path)

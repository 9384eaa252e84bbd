"""A small U-Net for one foreground class, trained on masks and, with FixMatch, on frames that have none."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from colofast.evaluation.learning import Arrays, flipped, optimise, seeded, shuffled_batches, to_pixels

CONFIDENCE = 0.95  # FixMatch's threshold for a pseudo-label
_LEVELS = 4
_RATE_TIMES_WIDTH = 0.08
_START_LOGIT = -2.0  # foreground is rare; from even odds, a short run spends its steps on learning that
_CROSS_ENTROPY_WEIGHT = 0.2  # beside Dice; at 1, short runs often end up predicting no foreground at all
_JITTER, _CUTOUT = 0.4, 0.4


def _convolutions(inputs: int, outputs: int) -> nn.Sequential:
    """With GroupNorm: under BatchNorm, unlabelled frames would also move the statistics used on real ones."""
    layers: list[nn.Module] = []
    for width in (inputs, outputs):
        layers += [nn.Conv2d(width, outputs, 3, padding=1, bias=False), nn.GroupNorm(2, outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        widths = [width << level for level in range(_LEVELS)]
        self.first = _convolutions(3, width)
        self.down = nn.ModuleList(_convolutions(narrow, wide) for narrow, wide in pairwise(widths))
        self.up = nn.ModuleList(_convolutions(wide + narrow, narrow) for wide, narrow in pairwise(widths[::-1]))
        self.head = nn.Conv2d(width, 1, 1)
        nn.init.constant_(self.head.get_parameter("bias"), _START_LOGIT)

    def forward(self, pixels: Tensor) -> Tensor:
        """(B, 3, H, W) to foreground logits (B, H, W)."""
        x, skips = self.first(pixels), []
        for block in self.down:
            skips.append(x)
            x = block(F.max_pool2d(x, 2, ceil_mode=True))
        for block, skip in zip(self.up, reversed(skips), strict=True):
            x = block(torch.cat([F.interpolate(x, skip.shape[2:]), skip], 1))
        return self.head(x)[:, 0]

    @torch.no_grad()
    def predict(self, frames: np.ndarray) -> np.ndarray:
        """uint8 (B, H, W, 3) to bool (B, H, W)."""
        return (self(to_pixels(frames, self.head.weight.device)) > 0).cpu().numpy()


def train_segmenter(
    labelled: Arrays,
    unlabelled: Arrays | None = None,
    *,
    steps: int = 300,
    batch_size: int = 16,
    width: int = 8,
    seed: int = 0,
    device: torch.device | str | None = None,
    on_step: Callable[[], None] | None = None,
) -> UNet:
    """`labelled` frames are uint8 (H, W, 4), the last channel a mask of 0 and 1; `unlabelled` ones are (H, W, 3).

    A seed gives the same weights and labelled batches with and without `unlabelled`.
    """
    with seeded(seed):
        model = UNet(width)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    labelled_rng, unlabelled_rng = np.random.default_rng(seed).spawn(2)

    def batches(frames: Arrays, rng: np.random.Generator) -> Iterator[np.ndarray]:
        for batch in shuffled_batches(len(frames), batch_size, rng):
            yield flipped([frames[index] for index in batch], rng)

    masked = batches(labelled, labelled_rng)
    unmasked = batches(unlabelled, unlabelled_rng) if unlabelled is not None and len(unlabelled) else None

    def next_loss() -> Tensor:
        batch = next(masked)
        loss = _mask_loss(model(to_pixels(batch[..., :3], device)), torch.tensor(batch[..., 3], device=device).float())
        return loss + fixmatch_loss(model, to_pixels(next(unmasked), device), unlabelled_rng) if unmasked else loss

    optimise(model, next_loss, steps, _RATE_TIMES_WIDTH / width, on_step)
    return model


def fixmatch_loss(model: Callable[[Tensor], Tensor], pixels: Tensor, rng: np.random.Generator) -> Tensor:
    """Where the model is confident on `pixels`, it must say the same of a strongly altered copy."""
    with torch.no_grad():
        probability = model(pixels).sigmoid()
    confident = torch.maximum(probability, 1 - probability) >= CONFIDENCE
    logits = model(_strongly_altered(pixels, rng))
    return _CROSS_ENTROPY_WEIGHT * F.binary_cross_entropy_with_logits(logits, probability.round(), confident.float())


def _mask_loss(logits: Tensor, masks: Tensor) -> Tensor:
    """Cross-entropy, and soft Dice so that a small polyp is worth finding."""
    probability = logits.sigmoid()
    dice = (2 * (probability * masks).sum() + 1) / (probability.sum() + masks.sum() + 1)
    return _CROSS_ENTROPY_WEIGHT * F.binary_cross_entropy_with_logits(logits, masks) + 1 - dice


def _strongly_altered(pixels: Tensor, rng: np.random.Generator) -> Tensor:
    """Jitters saturation, contrast and brightness, and greys out a box. Nothing moves, so the labels still fit."""
    count, _, height, width = pixels.shape
    saturation, contrast, brightness = pixels.new_tensor(rng.uniform(1 - _JITTER, 1 + _JITTER, (3, count, 1, 1, 1)))
    pixels = pixels.mean(1, keepdim=True).lerp(pixels, saturation)
    pixels = pixels.mean((1, 2, 3), keepdim=True).lerp(pixels, contrast)
    pixels = ((pixels + 1) * brightness - 1).clamp(-1, 1)
    box_height, box_width = int(_CUTOUT * height), int(_CUTOUT * width)
    corners = rng.integers((height - box_height + 1, width - box_width + 1), size=(count, 2))
    for image, (top, left) in zip(pixels, corners, strict=True):
        image[:, top : top + box_height, left : left + box_width] = 0
    return pixels

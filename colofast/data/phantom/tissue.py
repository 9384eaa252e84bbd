"""What the phantom's surface looks like, by finding, modality and bowel preparation."""

import math
from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

PHANTOM_ATTRIBUTES = {
    "finding": ("normal", "polyp", "colitis"),
    "modality": ("wli", "nbi"),
    "preparation": ("good", "fair", "poor"),
}
# Linear RGB. Narrow-band light turns mucosa grey-green, blood dark brown and stool red.
_PALETTES = {
    "wli": {
        "mucosa": (0.86, 0.36, 0.25),
        "vessel": (0.55, 0.07, 0.07),
        "polyp": (0.88, 0.17, 0.17),
        "inflamed": (0.66, 0.10, 0.08),
        "ulcer": (0.90, 0.72, 0.55),
        "stool": (0.55, 0.36, 0.04),
    },
    "nbi": {
        "mucosa": (0.36, 0.44, 0.34),
        "vessel": (0.03, 0.15, 0.15),
        "polyp": (0.34, 0.17, 0.08),
        "inflamed": (0.13, 0.15, 0.10),
        "ulcer": (0.70, 0.72, 0.70),
        "stool": (0.62, 0.09, 0.10),
    },
}
_STOOL_LEVELS = {"good": math.inf, "fair": 1.15, "poor": 0.15}  # of a unit normal field: none, 13% and 44% of the wall
_TEXELS, _PERIOD = 256, math.tau  # the texture wraps once around the tube, and repeats along it
# Cycles around the tube of each random field: veins, capillaries, stool, blotches, grain and the wet film's ripples.
_CYCLES = (3.5, 8.0, 4.0, 7.0, 22.0, 14.0, 14.0)


class Tissue:
    def __init__(self, rng: np.random.Generator, labels: Mapping[str, str], device: torch.device) -> None:
        self._labels = labels
        tint = rng.uniform(0.93, 1.07, 3)
        palette = _PALETTES[labels["modality"]]
        self._colours = {name: torch.tensor(tint * rgb).float().view(3, 1).to(device) for name, rgb in palette.items()}
        white = torch.from_numpy(rng.standard_normal((len(_CYCLES), _TEXELS, _TEXELS), np.float32))
        cycles = torch.hypot(torch.fft.fftfreq(_TEXELS)[:, None], torch.fft.rfftfreq(_TEXELS)) * _TEXELS
        relative = cycles / torch.tensor(_CYCLES)[:, None, None]
        fields = torch.fft.irfft2(torch.fft.rfft2(white) * relative * torch.exp(-relative.square().clamp(max=30)))
        fields = fields / fields.std((1, 2), keepdim=True)
        self._fields = F.pad(fields[None], (0, 1, 0, 1), mode="circular").to(device)

    def surface(self, angle: Tensor, z: Tensor, footprint: Tensor, is_polyp: Tensor) -> tuple[Tensor, Tensor]:
        """The colour (frames, 3, rays) and the wet film's slopes (frames, 2, rays), from (frames, rays) inputs.

        `footprint` is a pixel's size on the wall. Finer detail fades, since it would flicker.
        """
        place = torch.stack([angle, z], -1).remainder(_PERIOD) * (2 / _PERIOD) - 1
        fields = F.grid_sample(self._fields, place[None], align_corners=True)[0]  # (fields, frames, rays)
        veins, capillaries, stool, blotches, grain = fields[:5]
        detail = 1 / (1 + (12 * footprint).square())

        def line(field: Tensor, width: float, cycles: float) -> Tensor:
            blurred = width + 0.5 * cycles * footprint
            return torch.exp(-(field / blurred).square().clamp(max=20)) * (width / blurred)

        def above(field: Tensor, level: float) -> Tensor:
            return torch.sigmoid(((field - level) / (0.07 + 2 * footprint)).clamp(-20, 20))

        if self._labels["finding"] == "colitis":  # red and granular, with ulcers, and no vessel pattern
            layers = [("inflamed", torch.sigmoid(1.6 - blotches + grain * detail)), ("ulcer", above(blotches, 1.25))]
        else:
            network = 0.5 * line(capillaries, 0.1, _CYCLES[1]) * torch.sigmoid(2 * blotches)
            layers = [("vessel", torch.maximum(0.9 * line(veins, 0.07, _CYCLES[0]), network))]
        layers.append(("stool", 0.9 * above(stool + 0.12 * grain * detail, _STOOL_LEVELS[self._labels["preparation"]])))
        layers.append(("polyp", is_polyp.float()))
        colour = self._colours["mucosa"]
        for name, cover in layers:
            colour = torch.lerp(colour, self._colours[name], cover[:, None])
        return colour * (1 + 0.04 * grain * detail)[:, None], (fields[5:] * detail).transpose(0, 1)

"""The reference image as one vector, which gives DepthPilot its style."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from colofast.models.base import first_line
from colofast.models.pretrained import load_part, recorded_name
from colofast.specs.depthpilot import DEFAULT_IMAGE_ENCODER

NO_IMAGE_ENCODER = "none"
MAX_SIDE = 224  # what SVD shows its CLIP
_CLIP_TYPES = ("clip", "clip_vision_model")
_CLIP_STATISTICS = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_IMAGENET_STATISTICS = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_QUANTILES = 8


def shrink(images: Tensor, side: int) -> Tensor:
    """(N, 3, H, W) to a square, as SVD does it: a Gaussian blur that suits the ratio, then bicubic sampling."""
    for axis in 2, 3:
        sigma = max((images.shape[axis] / side - 1) / 2, 1e-3)
        radius = int(max(4 * sigma, 3)) // 2
        taps = torch.softmax(-((torch.arange(-radius, radius + 1, device=images.device) / sigma) ** 2) / 2, 0)
        padding = (0, 0, radius, radius) if axis == 2 else (radius, radius, 0, 0)
        images = (F.pad(images, padding, mode="reflect").unfold(axis, len(taps), 1) * taps).sum(-1)
    return F.interpolate(images, (side, side), mode="bicubic", align_corners=True)


class ImageEncoder(nn.Module):
    """A frozen transformers vision model: CLIP's projection, or any other's pooled output."""

    in_svd = False  # whether `name` is an SVD pipeline's

    def __init__(self, network: Any, name: str, statistics: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.network, self.name = network.eval().requires_grad_(False), name
        self.is_clip = network.config.model_type in _CLIP_TYPES
        statistics = (_CLIP_STATISTICS if self.is_clip else _IMAGENET_STATISTICS) | (statistics or {})
        self.mean, self.deviation = statistics["image_mean"], statistics["image_std"]
        # Those with a table of positions for a larger size interpolate it, except where that size is all they take.
        side = getattr(network.config, "image_size", MAX_SIDE)
        self.side: int = min(side, MAX_SIDE) if network.config.model_type.startswith("dino") else side
        self.settings = [list(self.mean), list(self.deviation), self.side]
        self.width: int = self(torch.zeros(1, 8, 8, 3, dtype=torch.uint8)).shape[1]

    @classmethod
    def load(cls, name: str | Path = DEFAULT_IMAGE_ENCODER, in_svd: bool = False) -> "ImageEncoder":
        """From a folder or a Hub id: a model's own, or an SVD pipeline's. "none" gives the `ColourEncoder`."""
        if name == NO_IMAGE_ENCODER:
            return ColourEncoder()
        from transformers import AutoConfig, AutoModel, CLIPVisionModelWithProjection
        from transformers.image_processing_base import ImageProcessingMixin

        subfolder = "image_encoder" if in_svd else ""
        try:
            config = AutoConfig.from_pretrained(str(name), subfolder=subfolder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot load the image encoder {name}: {first_line(error)}") from error
        loader = CLIPVisionModelWithProjection if config.model_type in _CLIP_TYPES else AutoModel
        network = load_part(loader, name, subfolder, "image encoder", trust_remote_code=False)
        if network.main_input_name != "pixel_values":
            raise ValueError(f"{name} is a {config.model_type} model, which takes no image; name a vision model")
        statistics = {}
        settings_folder = "feature_extractor" if in_svd else ""
        if not Path(name).is_dir() or Path(name, settings_folder, "preprocessor_config.json").exists():
            settings, _ = ImageProcessingMixin.get_image_processor_dict(str(name), subfolder=settings_folder)
            statistics = {key: settings[key] for key in _CLIP_STATISTICS if settings.get(key)}
        encoder = cls(network, recorded_name(name), statistics)
        encoder.in_svd = in_svd
        return encoder

    @torch.no_grad()
    def forward(self, frames: Tensor) -> Tensor:
        """uint8 (N, H, W, 3) -> fp32 (N, width)."""
        images = shrink(frames.to(self.network.device).permute(0, 3, 1, 2).float() / 255, self.side)
        mean, deviation = (images.new_tensor(x).view(-1, 1, 1) for x in (self.mean, self.deviation))
        output = self.network(pixel_values=((images - mean) / deviation).to(self.network.dtype))
        pooled = output.image_embeds if self.is_clip else getattr(output, "pooler_output", None)
        return (output.last_hidden_state.mean(1) if pooled is None else pooled).flatten(1).float()


class ColourEncoder(ImageEncoder):
    """No network: each channel's quantiles, which hold an image's palette and nothing of its layout."""

    def __init__(self) -> None:
        nn.Module.__init__(self)
        self.name, self.width, self.settings = NO_IMAGE_ENCODER, 3 * _QUANTILES, []

    def forward(self, frames: Tensor) -> Tensor:
        ranked = frames.flatten(1, 2).sort(1).values  # (N, pixels, 3)
        ranks = (2 * torch.arange(_QUANTILES) + 1) * ranked.shape[1] // (2 * _QUANTILES)
        return ranked[:, ranks].flatten(1).float() / 63.75 - 2  # about unit spread, like a network's

"""Depth for video that has none, from any depth estimator that transformers can load."""

from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import nn

from colofast.models.base import first_line
from colofast.models.pretrained import load_part, recorded_name


class DepthEstimator(nn.Module):
    """A frozen network and its image processor. `inverse` says whether larger values mean nearer."""

    def __init__(self, network: Any, processor: Any, name: str) -> None:
        super().__init__()
        self.network, self.processor, self.name = network.eval().requires_grad_(False), processor, name
        # Depth Anything's configuration says which it gives. MiDaS's DPT gives inverse depth, and the rest metres.
        kind = getattr(network.config, "depth_estimation_type", None)
        self.inverse: bool = kind == "relative" if kind else network.config.model_type == "dpt"
        self.settings = processor.to_json_string()

    @classmethod
    def load(cls, name: str | Path) -> Self:
        from transformers import AutoImageProcessor, AutoModelForDepthEstimation

        network = load_part(AutoModelForDepthEstimation, name, "", "depth estimator", trust_remote_code=False)
        try:
            processor = AutoImageProcessor.from_pretrained(str(name), trust_remote_code=False)
        except (OSError, ValueError, ImportError) as error:  # some processors need torchvision
            raise ValueError(f"cannot load the image processor of {name}: {first_line(error)}") from error
        return cls(network, processor, recorded_name(name))

    @torch.no_grad()
    def forward(self, frame: np.ndarray) -> np.ndarray:
        """uint8 (H, W, 3) -> fp32 (H, W), in the estimator's own units."""
        inputs = self.processor(images=Image.fromarray(frame), return_tensors="pt")
        outputs = self.network(**inputs.to(self.network.device, self.network.dtype))
        # The second argument has a different name in ZoeDepth's processor.
        (result,) = self.processor.post_process_depth_estimation(outputs, [frame.shape[:2]])
        return result["predicted_depth"].float().clamp_min(0).cpu().numpy()  # bicubic resizing rings below zero

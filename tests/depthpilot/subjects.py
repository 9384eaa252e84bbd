"""Small random DepthPilots, an SVD folder, and a depth estimator."""

import numpy as np
import torch

from colofast.models import DepthPilot, DepthPilotConfig, PixelCodec
from colofast.models.depthpilot.image_encoder import ColourEncoder
from colofast.pipelines import DepthPilotPipeline

ON_PIXELS = {"channels": 3, "downscale": 1, "embedding_width": 24, "frames": 3, "latent_size": (8, 8), "depth_width": 8}


def wake(model):
    """A fresh adapter adds zero, which would let a broken one pass."""
    for name, weight in model.named_parameters():
        if name.startswith("asd.") or name == "gamma":
            weight.data.normal_(0.5 * (name == "gamma"), 0.2)
    return model


def pixel_pipeline(**changes):
    torch.manual_seed(0)
    model = wake(DepthPilot(DepthPilotConfig.preset("tiny", **ON_PIXELS | changes)))
    return DepthPilotPipeline(model.eval(), PixelCodec(), ColourEncoder())


def some_depth(seed=0, shape=(3, 8, 8)):
    return np.random.default_rng(seed).uniform(1, 5, shape).astype(np.float32)


def some_image(seed=0, shape=(8, 8)):
    return np.random.default_rng(seed).integers(0, 256 - 60 * seed, (*shape, 3), np.uint8)


def svd_pipeline():
    """diffusers' own, small and random. Its VAE halves height and width."""
    from diffusers import StableVideoDiffusionPipeline
    from transformers import CLIPImageProcessor, CLIPVisionConfig, CLIPVisionModelWithProjection

    from bench.rivals.svd import random_temporal_vae, random_unet, scheduler

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    clip = CLIPVisionModelWithProjection(CLIPVisionConfig(**sizes, projection_dim=32, patch_size=32)).eval()
    levels = {"down_block_types": ("DownEncoderBlock2D",) * 2, "block_out_channels": (32, 32), "layers_per_block": 1}
    vae = random_temporal_vae(True, **levels)
    pipe = StableVideoDiffusionPipeline(vae, clip, random_unet(True), scheduler(), CLIPImageProcessor())
    pipe.set_progress_bar_config(disable=True)
    return pipe


def write_vision_model(folder):
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=28)
    Dinov2Model(config).save_pretrained(folder)
    return folder


def write_depth_estimator(folder, kind="relative"):
    from transformers import DepthAnythingConfig, DepthAnythingForDepthEstimation, Dinov2Config, DPTImageProcessor

    torch.manual_seed(0)
    backbone = Dinov2Config(
        hidden_size=8,
        num_hidden_layers=2,
        num_attention_heads=1,
        image_size=28,
        out_indices=[1, 2],
        reshape_hidden_states=False,
    )
    config = DepthAnythingConfig(
        backbone_config=backbone,
        reassemble_hidden_size=8,
        reassemble_factors=[2, 1],
        neck_hidden_sizes=[4, 4],
        fusion_hidden_size=4,
        head_hidden_size=4,
        depth_estimation_type=kind,
        initializer_range=0.2,
    )
    network = DepthAnythingForDepthEstimation(config)
    network.head.conv3.weight.data.abs_()  # or its last ReLU could leave nothing
    network.head.conv3.bias.data.fill_(0.1)
    network.save_pretrained(folder)
    DPTImageProcessor(size={"height": 28, "width": 28}).save_pretrained(folder)
    return folder

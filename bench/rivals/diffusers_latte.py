"""diffusers' Latte with the settings of `maxin-cn/Latte-1`, and random weights."""

from typing import Any


def random_diffusers_latte(*, width: int, heads: int, depth: int, size: int, frames: int, **changes: Any) -> Any:
    """`depth` counts spatial and temporal blocks together; `size` is the side of the latents."""
    from diffusers import LatteTransformer3DModel  # the other rivals run without diffusers

    config = {
        "num_attention_heads": heads,
        "attention_head_dim": width // heads,
        "cross_attention_dim": width,
        "num_layers": depth // 2,
        "sample_size": size,
        "video_length": frames,
        "caption_channels": 4096,
        "in_channels": 4,
        "out_channels": 8,
        "patch_size": 2,
        "attention_bias": True,
        "activation_fn": "gelu-approximate",
        "norm_type": "ada_norm_single",
        "norm_elementwise_affine": False,
        "norm_eps": 1e-6,
    }
    return LatteTransformer3DModel(**config | changes)

"""Latte's and Endora's weights under ColoDiff's names."""

import math
import re
from collections.abc import Mapping

import torch
from torch import Tensor

from colofast.specs.colodiff import ColoDiffConfig

HEADS_BY_WIDTH = {384: 6, 768: 12, 1024: 16, 1152: 16}
TRAINING_ONLY = re.compile(r"(linear|linear_2|cov)\.")  # Endora's heads for its DINO loss
RENAMED = {
    "x_embedder.proj.": "patch_embed.",
    "t_embedder.mlp.": "time_mlp.",
    "y_embedder.embedding_table.": "prototypes.0.",
    "final_layer.linear.": "head.",
    "temp_embed": "frame_embed",
}


def _config(weights: Mapping[str, Tensor], heads: int | None) -> ColoDiffConfig:
    width, channels, patch, _ = weights["x_embedder.proj.weight"].shape
    if heads is None and width not in HEADS_BY_WIDTH:
        raise ValueError(
            f"it does not store its number of heads, and width {width} is unusual; "
            "give num_heads, or --num-heads to convert or train"
        )
    side = math.isqrt(weights["pos_embed"].shape[-2]) * patch
    table = weights.get("y_embedder.embedding_table.weight")
    return ColoDiffConfig(
        depth=sum(name.endswith(".attn.qkv.weight") for name in weights),
        width=width,
        heads=HEADS_BY_WIDTH[width] if heads is None else heads,
        patch_size=patch,
        channels=channels,
        frames=weights["temp_embed"].shape[-2],
        latent_size=(side, side),
        attributes={} if table is None else {"label": [str(index) for index in range(len(table) - 1)]},
        learn_variance=len(weights["final_layer.linear.weight"]) == 2 * channels * patch**2,
        context_share=0.0,
        content_embed=False,
    )


def _renamed(name: str) -> str:
    return next((new + name.removeprefix(old) for old, new in RENAMED.items() if name.startswith(old)), name)


def convert_latte(
    released: Mapping[str, Tensor], num_heads: int | None = None
) -> tuple[ColoDiffConfig, dict[str, Tensor]]:
    weights = {name: value for name, value in released.items() if not TRAINING_ONLY.match(name)}
    try:
        config = _config(weights, num_heads)
        owners = [*(f"blocks.{index}" for index in range(config.depth)), "final_layer"]
        for kind in "weight", "bias":
            parts = [weights.pop(f"{owner}.adaLN_modulation.1.{kind}") for owner in owners]
            weights[f"modulation.{kind}"] = torch.cat(parts)
    except KeyError as error:
        raise ValueError(f"it is not a whole Latte or Endora checkpoint: {error} is missing") from error
    except (IndexError, RuntimeError) as error:
        raise ValueError(f"its tensors are not shaped like Latte's: {error}") from error
    weights["x_embedder.proj.weight"] = weights["x_embedder.proj.weight"].flatten(1)
    for table in "pos_embed", "temp_embed":
        weights[table] = weights[table].squeeze(0)
    return config, {_renamed(name): value for name, value in weights.items()}

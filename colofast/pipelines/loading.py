"""`colofast.load`: from a name to a pipeline that is ready to run."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from colofast.devices import default_device
from colofast.extras import naming_extras
from colofast.models import FrameCodec
from colofast.models.depthpilot.image_encoder import ImageEncoder
from colofast.models.depthpilot.temporal_codec import TemporalCodec
from colofast.pipelines.base import Pipeline
from colofast.pipelines.depthpilot.pipeline import check_parts_fit
from colofast.store import SavedModel, load_model


def load(
    name: str | Path,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    *,
    fp8: bool = False,
    num_heads: int | None = None,
    **frozen_parts: str | Path | None,
) -> Pipeline:
    """Opens a model with its frozen parts, as the pipeline of its class.

    Args:
        name: A built-in name, a run, a model folder, a Hub id, or a Latte, Endora, EndoGen or LlamaGen file.
        device: By default the GPU if there is one that torch supports, and otherwise the CPU.
        dtype: By default half precision on a GPU, and fp32 on a CPU.
        fp8: Whether to run ColoDiff's large linear layers in fp8.
        num_heads: Attention heads of a Latte or Endora file of an unusual width.
        **frozen_parts: `vae`, `tokenizer`, `image_encoder` or `base`, in place of one that has moved.

    Example:
        >>> pipe = colofast.load("demo")
        >>> pipe(label="polyp", num_inference_steps=2).frames.shape
        (1, 16, 64, 64, 3)
    """
    with naming_extras():
        saved = load_model(name, None, importing={"num_heads": num_heads}, with_base=True, **frozen_parts)
        if (spec := saved.spec).pipeline is None:
            raise ValueError(f"{name} holds a model of class {spec.name}, which generates no video")
        pipe: Pipeline = spec.get("pipeline").from_saved(saved)
    pipe.to(device or default_device(), dtype)
    pipe.fp8 = fp8
    return pipe


def check_local_parts(saved: SavedModel) -> None:
    """Refuses a frozen part on this machine that does not load, or does not fit the model. Nothing is downloaded."""
    named = {key: name for key, name in saved.parts.items() if name}
    local = {key for key, name in named.items() if name == "none" or Path(name).exists()}
    if local and local == named.keys():
        saved.spec.get("pipeline").from_saved(saved)
    elif local and saved.spec.follows_depth:  # it has several parts, and one on the Hub is taken to fit
        config = saved.model.config
        codec: Any = SimpleNamespace(channels=config.channels, downscale=config.downscale)
        encoder: Any = SimpleNamespace(width=config.embedding_width)
        if (key := "vae" if "vae" in named else "svd") in local:
            codec = (FrameCodec if key == "vae" else TemporalCodec).load(named[key])
        if (key := "image_encoder" if "image_encoder" in named else "svd") in local:
            encoder = ImageEncoder.load(named[key], in_svd=key == "svd")
        check_parts_fit(config, codec, encoder)

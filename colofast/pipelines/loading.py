"""`colofast.load`: from a name to a pipeline that is ready to run."""

from pathlib import Path

import torch

from colofast.devices import default_device
from colofast.extras import naming_extras
from colofast.pipelines.base import Pipeline
from colofast.store import load_model


def load(
    name: str | Path,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    *,
    fp8: bool = False,
    **frozen_parts: str | Path | None,
) -> Pipeline:
    """Opens a model with its frozen parts, as the pipeline of its class.

    Args:
        name: A built-in name, a run, a model folder, a Hub id, or a Latte, Endora, EndoGen or LlamaGen file.
        device: By default the GPU if there is one that torch supports, and otherwise the CPU.
        dtype: By default half precision on a GPU, and fp32 on a CPU.
        fp8: Whether to run ColoDiff's large linear layers in fp8.
        **frozen_parts: `vae`, `tokenizer`, `image_encoder` or `base`, in place of one that has moved.

    Example:
        >>> pipe = colofast.load("demo")
        >>> pipe(label="polyp", num_inference_steps=2).frames.shape
        (1, 16, 64, 64, 3)
    """
    with naming_extras():
        saved = load_model(name, None, importing=None, with_base=True, **frozen_parts)
        if (spec := saved.spec).pipeline is None:
            raise ValueError(f"{name} holds a model of class {spec.name}, which generates no video")
        pipe: Pipeline = spec.get("pipeline").from_saved(saved)
    pipe.to(device or default_device(), dtype)
    pipe.fp8 = fp8
    return pipe

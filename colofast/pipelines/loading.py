"""`colofast.load`: from a name to a pipeline that is ready to run."""

import inspect
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from colofast.pipelines.base import Pipeline
from colofast.pipelines.sources import model_folder
from colofast.pipelines.storage import read_description

# A model class -> the module of its pipeline, `<class>Pipeline`. Imported on use: some take seconds.
PIPELINES = {
    "ColoDiff": "colofast.pipelines.colodiff",
    "DepthPilot": "colofast.pipelines.depthpilot",
}


def load(
    name: str | Path,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    **frozen_parts: str | Path | None,
) -> Any:
    """Open a built-in model, a model folder or a Hub id: on the GPU in half precision, or else on the CPU in fp32.

    `vae`, `tokenizer` or `base` stands in for the one that the model records, for when that folder has moved.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    given = {part: source for part, source in frozen_parts.items() if source is not None}
    folder = model_folder(name)
    pipeline_class = _pipeline_class(read_description(folder)["model_class"], name, list(given))
    return pipeline_class.from_folder(folder, **given).to(device, dtype)


def _pipeline_class(model_class: str, name: str | Path, parts: list[str]) -> type[Pipeline]:
    if model_class not in PIPELINES:
        raise ValueError(f"{name} holds a model of class {model_class}; this release runs {', '.join(PIPELINES)}")
    pipeline_class = getattr(import_module(PIPELINES[model_class]), f"{model_class}Pipeline")
    _, *known = inspect.signature(pipeline_class.from_folder).parameters
    if unknown := [part for part in parts if part not in known]:
        raise ValueError(f"{name} is of class {model_class}, which takes {' or '.join(known)}, not {unknown[0]}")
    return pipeline_class

"""`colofast.load`: from a name to a pipeline that is ready to run."""

import inspect
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from colofast.pipelines.importing import is_imported
from colofast.pipelines.sources import model_folder
from colofast.pipelines.storage import read_description

# A model class -> the module of its pipeline, `<class>Pipeline`. Imported on use: some take seconds.
PIPELINES = {
    "ColoDiff": "colofast.pipelines.colodiff",
    "DepthPilot": "colofast.pipelines.depthpilot",
    "EndoGen": "colofast.pipelines.endogen",
}


def load(
    name: str | Path,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    *,
    fp8: bool = False,
    **frozen_parts: str | Path | None,
) -> Any:
    """Open a built-in model, a model folder, a Hub id or an EndoGen file.

    By default it is in half precision on the GPU if there is one, and otherwise in fp32 on the CPU.
    `vae`, `tokenizer` or `base` stands in for the one that the model records, for when that folder has moved.
    `fp8` runs ColoDiff's large linear layers in fp8.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    given = {part: source for part, source in frozen_parts.items() if source is not None}
    if is_imported(name):  # of other projects' files, only EndoGen's say all that is needed to run them
        source, model_class = name, "EndoGen"
    else:
        source = model_folder(name)
        model_class = read_description(source)["model_class"]
    if fp8 and model_class != "ColoDiff":
        raise ValueError(f"only ColoDiff runs in fp8, and {name} is of class {model_class}; leave out --fp8 (fp8=True)")
    pipe = _pipeline_class(model_class, name, list(given)).from_folder(source, **given).to(device, dtype)
    if fp8:
        pipe.fp8 = True
    return pipe


def _pipeline_class(model_class: str, name: str | Path, parts: list[str]) -> Any:
    if model_class not in PIPELINES:
        raise ValueError(f"{name} holds a model of class {model_class}; this release runs {', '.join(PIPELINES)}")
    pipeline_class = getattr(import_module(PIPELINES[model_class]), f"{model_class}Pipeline")
    _, *known = inspect.signature(pipeline_class.from_folder).parameters
    if unknown := [part for part in parts if part not in known]:
        raise ValueError(f"{name} is of class {model_class}, which takes {' or '.join(known)}, not {unknown[0]}")
    return pipeline_class

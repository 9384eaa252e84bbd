"""`colofast.load`: from a name to a pipeline that is ready to run."""

from pathlib import Path

import torch

from colofast.models import FrameCodec
from colofast.models.checkpoints import first_line
from colofast.pipelines.colodiff import ColoDiffPipeline
from colofast.pipelines.storage import CONFIG_FILE, WEIGHTS_FILE, load_model


def model_folder(name: str | Path) -> Path:
    """The folder that holds a saved model, downloaded first if `name` is a Hub id."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.is_file():
        raise ValueError(
            f"{name} is a file, not a model folder; `colofast convert` imports a Latte or Endora checkpoint"
        )
    # A mistyped local path is not sent to the Hub: an id is owner/name, where owner is no folder here.
    if isinstance(name, Path) or len(path.parts) != 2 or path.parent.exists():
        raise ValueError(f"there is no model folder {name}; give a folder that `colofast train` wrote, or a Hub id")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=[CONFIG_FILE, WEIGHTS_FILE]))
    except Exception as error:  # the Hub's errors share no base class
        raise ValueError(f"{name} is no folder here, and cannot be downloaded: {first_line(error)}") from error


def load(
    name: str | Path,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    *,
    vae: str | Path | None = None,
) -> ColoDiffPipeline:
    """Open a model folder or Hub id: by default in fp16 on the GPU if there is one, and otherwise in fp32 on the CPU.

    `vae` stands in for the one that the model records, for when that folder has moved.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    model, vae_name, fps = load_model(model_folder(name))
    return ColoDiffPipeline(model, FrameCodec.load(vae or vae_name), fps).to(device, dtype)

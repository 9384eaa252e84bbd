"""Frozen parts from a folder or a Hub id, through diffusers and transformers: safetensors only, and no remote code."""

from pathlib import Path
from typing import Any

import torch

from colofast.models.base import first_line


def recorded_name(name: str | Path) -> str:
    """What a checkpoint calls a part: the whole path of a folder or file, or the Hub id."""
    path = Path(name).expanduser()
    return str(path.resolve() if path.exists() else name)


def load_part(loader: Any, name: str | Path, subfolder: str, what: str, **options: Any) -> Any:
    """`loader.from_pretrained` in fp32, refusing files that would leave some of its weights random."""
    if (files := list(Path(name, subfolder).glob("*.safetensors"))) and all(".fp16" in file.name for file in files):
        options["variant"] = "fp16"  # many download only these
    try:
        part, found = loader.from_pretrained(
            str(name), subfolder=subfolder, use_safetensors=True, output_loading_info=True, **options
        )
    except (OSError, ValueError, RuntimeError) as error:
        cause = "" if Path(name).is_dir() else "it is no folder here, and could not be downloaded: "
        raise ValueError(f"cannot load the {what} {name}: {cause}{first_line(error)}") from error
    if found["missing_keys"]:
        raise ValueError(f"cannot load the {what} {name}: it lacks {sorted(found['missing_keys'])[0]}")
    return torch.nn.Module.float(part).eval()

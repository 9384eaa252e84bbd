"""A model folder that is meant for sharing: built from a list of what may be in it, with its local frozen parts."""

import json
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from colofast.files import staged
from colofast.outputs import check_apart, held
from colofast.pipelines import storage
from colofast.pipelines.importing import load_tokenizer

_FIELDS = ("pipeline_class", "model_class", "model", "fps", "base", *storage.FROZEN_KEYS)
_PART_FILE = re.compile(
    r"(preprocessor_)?config\.json|(diffusion_pytorch_)?model(\.fp16)?(-\d+-of-\d+)?\.safetensors(\.index(\.fp16)?\.json)?"
)
_SVD_FOLDERS = ("vae", "image_encoder", "feature_extractor")


def write_shareable(
    folder: Path, fields: Mapping[str, Any], weights: Mapping[str, Tensor], overwrite: bool = False
) -> None:
    """`storage.write_folder`, with a copy of each frozen part that is a local file or folder in place of its path."""
    fields = {key: value for key, value in fields.items() if key in _FIELDS}
    local = {key: Path(name) for key, name in storage.frozen_names(fields).items() if _is_path(name)}
    for key, path in local.items():
        if not path.exists():
            advice = f"name it with --{key}" if key in ("vae", "tokenizer") else "put it back there"
            raise ValueError(f"the model's {key.replace('_', ' ')} is no longer at {path}; {advice}")
    check_apart(folder, local.values())
    with held(folder), ExitStack() as stack:
        if local:
            (parts := stack.enter_context(staged(folder / storage.PARTS_FOLDER, overwrite=overwrite))).mkdir()
            for key, path in local.items():
                _copy_part(key, path, parts / key)
        fields = storage.with_frozen_names(fields, {key: storage.inside(key) for key in local})
        storage.write_folder(folder, fields, weights, overwrite)


def _is_path(name: str) -> bool:
    return Path(name).is_absolute() or name.startswith((".", "~")) or (name != "none" and Path(name).exists())


def _copy_part(key: str, source: Path, target: Path) -> None:
    if key == "tokenizer":
        storage.save_model(target, load_tokenizer(source))
    elif (
        key == "base" and (source / storage.CONFIG_FILE).exists()
    ):  # a whole DepthPilot, of which only the UNet is used
        base = storage.read_description(source) | {"svd": None, "vae": "none", "image_encoder": "none"}
        write_shareable(target, base, storage.read_folder_weights(source))
    elif key == "base":
        _copy_files([*(source / "unet").glob("*"), source / "vae" / "config.json"], source, target)
    elif key == "svd":
        _copy_files((path for name in _SVD_FOLDERS for path in (source / name).glob("*")), source, target)
    else:
        _copy_files(source.glob("*"), source, target)


def _copy_files(paths: Iterable[Path], source: Path, target: Path) -> None:
    """Another library's model, without the notes that it keeps of where it came from."""
    for path in (path for path in paths if _PART_FILE.fullmatch(path.name)):
        (copy := target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".json":
            copy.write_text(json.dumps(_without_origins(json.loads(path.read_bytes())), indent=2) + "\n")
        else:
            save_file(load_file(path), copy, metadata={"format": "pt"})
            shutil.copymode(path, copy)


def _without_origins(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {
        key: _without_origins(inner)
        for key, inner in value.items()
        if not key.endswith("name_or_path") and not (isinstance(inner, str) and re.search(r"[/\\]", inner))
    }

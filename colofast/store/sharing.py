"""A model folder that is meant for sharing: built from a list of what may be in it, with its local frozen parts."""

import json
import re
import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from colofast.files import staged
from colofast.options import as_flag
from colofast.outputs import check_apart, held
from colofast.specs import ModelSpec
from colofast.store import folders
from colofast.store.models import SavedModel, load_model, save_model

_PART_FILE = re.compile(
    r"(preprocessor_)?config\.json|(diffusion_pytorch_)?model(\.fp16)?(-\d+-of-\d+)?\.safetensors(\.index(\.fp16)?\.json)?"
)


def share_model(folder: Path, saved: SavedModel, overwrite: bool = False) -> None:
    """`save_model`, with a copy of each frozen part that is a local file or folder in place of its path."""
    model, spec = saved.model, saved.spec
    names = {**saved.parts, "base": model.base and model.base.name}
    local = {key: Path(name) for key, name in names.items() if name and _is_path(name)}
    for key, path in local.items():
        if not path.exists():
            raise ValueError(
                f"the model's {spec.part_options[key]} is no longer at {path}; name it with {as_flag(key)}"
            )
    check_apart(folder, local.values())
    with held(folder), ExitStack() as stack:
        if local:
            (parts := stack.enter_context(staged(folder / folders.PARTS_FOLDER, overwrite=overwrite))).mkdir()
            for key, path in local.items():
                _copy_part(spec, key, path, parts / key)
        names |= {key: folders.inside(key) for key in local}
        if base := names.pop("base"):
            model.base = model.base._replace(name=base)
        save_model(folder, model, saved.fps, overwrite, adapter=bool(base), **names)


def _is_path(name: str) -> bool:
    return Path(name).is_absolute() or name.startswith((".", "~")) or (name != "none" and Path(name).exists())


def _copy_part(spec: ModelSpec, key: str, source: Path, target: Path) -> None:
    part = next((part for part in spec.parts if part.name == key), None)  # none for the base
    if part and part.model:
        save_model(target, load_model(source, part.model).model)
    elif part:
        _copy_files((path for name in part.folders for path in (source / name).glob("*")), source, target)
    elif (source / folders.CONFIG_FILE).exists():  # a whole model, of which only the UNet is used, in its own dtype
        fields = folders.read_description(source)
        kept = {name: fields[name] for name in ("pipeline_class", "model_class", "model", "fps")}
        unused = {name: None if name == spec.base_part else "none" for name in spec.default_parts}
        folders.write_folder(target, kept | unused, folders.read_folder_weights(source))
    else:
        _copy_files([*(source / "unet").glob("*"), source / "vae" / "config.json"], source, target)


def _copy_files(paths: Iterable[Path], source: Path, target: Path) -> None:
    """Another library's model, without the notes that it keeps of where it came from."""
    files = [path for path in paths if _PART_FILE.fullmatch(path.name)]
    if not any(path.suffix == ".safetensors" for path in files):
        raise ValueError(f"{source} holds no weights to copy; name a model's folder, with its .safetensors files")
    for path in files:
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

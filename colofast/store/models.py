"""The reader and the writer. What differs between models is in their specs."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from colofast.models.base import Base, Model, read_checkpoint, state_dict_in
from colofast.models.pretrained import recorded_name
from colofast.options import DEFAULT_FPS, as_flag
from colofast.specs import SPECS, ModelSpec, Release, spec_named, spec_of
from colofast.store import folders
from colofast.store.sources import checkpoint_file, model_folder

SVD_FPS = 7.0


class SavedModel(NamedTuple):
    model: Any
    parts: Mapping[str, str | None]  # the folder or Hub id of each frozen part
    fps: float

    @property
    def spec(self) -> ModelSpec:
        return spec_of(self.model)


def load_model(
    source: str | Path,
    expected: str | None = None,
    *,
    importing: Mapping[str, Any] | None = None,
    with_base: bool = True,
    **parts: str | Path | None,
) -> SavedModel:
    """Reads a model, in fp32 on the CPU, without its frozen parts.

    Args:
        source: A built-in name, a run, a model folder, a Hub id or another project's checkpoint file.
        expected: The only class that will do, such as "ColoDiff".
        importing: What a checkpoint file does not store, such as Latte's `num_heads`.
        with_base: Whether to load an adapter's base. Without it the model can only be saved again.
        **parts: Names that stand in for those of the recorded frozen parts, or of the `base`.

    Example:
        >>> model, parts, fps = load_model("demo")
        >>> parts
        {'vae': 'none'}
    """
    importing = {name: value for name, value in (importing or {}).items() if value is not None}
    path = checkpoint_file(source)
    if importing and not path:
        raise ValueError(f"{as_flag(min(importing))} does not apply to {source}, which records its own; leave it out")
    saved = _import(path, importing) if path else _read(model_folder(source))
    spec, given = saved.spec, {name: str(value) for name, value in parts.items() if value}
    if expected not in (None, spec.name):
        raise ValueError(f"{source} holds a model of class {spec.name}, and this needs {expected}")
    if unknown := [name for name in given if name not in spec.part_options]:
        raise ValueError(
            f"{as_flag(unknown[0])} does not apply to {source}: {spec.name} "
            f"takes {' or '.join(spec.part_options) or 'no frozen part'}, not {unknown[0]}"
        )
    if spec.base_part and (with_base or "base" in given):
        saved = _with_base(saved, source, given.pop("base", None))
    return saved._replace(parts={**saved.parts, **given})


def save_model(
    folder: str | Path,
    model: Model,
    fps: float = DEFAULT_FPS,
    overwrite: bool = False,
    *,
    adapter: bool = False,
    **parts: str | Path | None,
) -> None:
    """Writes a folder that `load_model` and `colofast.load` open, with the weights in their present dtype.

    Args:
        folder: Its other files are left alone.
        model: A model that has a spec.
        fps: The rate at which its frames play.
        overwrite: Whether a model that is there may be replaced.
        adapter: Whether to leave out the weights of the model's base, and record where they are.
        **parts: The folder or Hub id of each frozen part. A folder is recorded by its whole path, not copied.

    Example:
        >>> model, parts, fps = load_model("demo")
        >>> save_model("copy", model, fps, **parts)
        >>> load_model("copy").parts
        {'vae': 'none'}
    """
    spec, weights = spec_of(model), model.state_dict()
    names = _recorded_parts(spec, parts)
    if not 0 < fps < math.inf:
        raise ValueError(f"fps must be a positive number, not {fps}")
    with torch.device("meta"):
        if foreign := sorted(weights.keys() ^ spec.get("model")(model.config).state_dict().keys()):
            raise ValueError(f"the model would not load again because of {foreign[0]}; merge or remove adapters first")
    fields: dict[str, Any] = {"model_class": spec.name, "model": asdict(model.config)}
    if spec.pipeline:
        fields = {"pipeline_class": f"{spec.name}Pipeline", **fields, **names, "fps": fps}
    if adapter:
        fields["base"], weights = _as_adapter(folder, model)
    folders.write_folder(folder, fields, weights, overwrite)


def open_base(name: str | Path, spec: ModelSpec) -> SavedModel:
    """What an adapter can be built on: an SVD pipeline, or a whole saved model such as a first stage."""
    folder = model_folder(name)
    if not (folder / folders.CONFIG_FILE).exists():
        source = folder if Path(name).expanduser().is_dir() else name
        model = spec.get("model").from_svd(source, pda=False, asd=False)
        return SavedModel(model, dict.fromkeys(spec.default_parts) | {str(spec.base_part): model.base.name}, SVD_FPS)
    saved = load_model(folder, spec.name, with_base=False)
    if saved.model.base:
        raise ValueError(f"{name} is an adapter, and a base is a whole model; to train it further, use --init")
    saved.model.base = Base(recorded_name(Path(name).expanduser()), saved.model.unet_digest())
    return saved


def _recorded_parts(spec: ModelSpec, parts: Mapping[str, str | Path | None]) -> dict[str, str | None]:
    """None is assumed: the weights do not show which VAE or tokenizer they were trained with."""
    if unknown := sorted(parts.keys() - spec.default_parts.keys()):
        raise ValueError(f"{spec.name} takes {' or '.join(spec.default_parts) or 'no frozen part'}, not {unknown[0]}")
    names: dict[str, str | None] = {}
    for part in spec.parts:
        name = parts.get(part.name)
        if part.default and not (name or parts.get(spec.base_part or "")):
            raise ValueError(
                f"name the model's {part.title} with {part.name}=, such as {part.default!r}, "
                "or pass the parts that load_model returned"
            )
        if name and name not in ("none", folders.inside(part.name)):
            name = recorded_name(name.expanduser().absolute() if isinstance(name, Path) else name)
        names[part.name] = str(name) if name else None
    return names


def _read(folder: Path) -> SavedModel:
    fields = folders.read_description(folder)
    with folders.reading_description(folder):
        spec = spec_named(fields["model_class"])
        config, fps = spec.config(**fields["model"]), float(fields["fps"]) if spec.pipeline else DEFAULT_FPS
        parts = {part.name: fields[part.name] and str(fields[part.name]) for part in spec.parts}
        base = Base(**fields["base"]) if spec.base_part and "base" in fields else None
    kind, weights = spec.get("model"), folders.read_folder_weights(folder)
    try:
        model = kind.from_adapter(config, weights, base) if base else kind.from_weights(config, weights)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the weights in {folder} do not fit its {folders.CONFIG_FILE}: {error}") from error
    return SavedModel(model, parts, fps)


def _import(path: Path, importing: Mapping[str, Any]) -> SavedModel:
    content, importers = read_checkpoint(path), {spec.name: spec.importer for spec in SPECS.values() if spec.importer}
    weights = state_dict_in(content, path, (*Model.CHECKPOINT_KEYS, "ema"))
    name = next((name for name, importer in importers.items() if importer.marker in weights), None)
    if name is None:
        known = ", ".join(importer.projects for importer in importers.values())
        raise ValueError(f"cannot import {path}: it is none of the checkpoints that colofast reads ({known})")
    if unknown := importing.keys() - importers[name].options:
        raise ValueError(f"{as_flag(min(unknown))} does not apply to {path} ({name}); leave it out")
    spec = SPECS[name]
    model = spec.get("model").from_file(path, content, **importing)
    for release in spec.built_in.values():  # a published file is known by its name, wherever it is
        if isinstance(release, Release) and release.file_name == path.name:
            if model.config.null_labels == [len(release.classes)]:
                model.config = replace(model.config, attributes={"label": release.classes})
            else:
                message = f"{path} does not have the {len(release.classes)} published classes, so its own are numbered"
                warnings.warn(message, stacklevel=3)
    return SavedModel(model, spec.default_parts, DEFAULT_FPS)


def _with_base(saved: SavedModel, source: str | Path, given: str | None) -> SavedModel:
    """An adapter with its base's UNet. For a whole model, `given` stands in for the recorded SVD pipeline."""
    model, recorded, key = saved.model, saved.model.base, str(saved.spec.base_part)
    if recorded is None:
        if given and not saved.parts[key]:
            raise ValueError(f"{source} is a whole model that takes nothing from a base; leave out --base")
        return saved._replace(parts={**saved.parts, key: given or saved.parts[key]})
    try:
        found = open_base(given or recorded.name, saved.spec)
    except ValueError as error:
        raise ValueError(f"{source} is an adapter, and needs its base, which --base can name: {error}") from error
    if found.model.base.digest != recorded.digest:
        raise ValueError(
            f"{source} is an adapter for another base: the UNet in {given or recorded.name} does not have the weights "
            f"that {recorded.name} had when the adapter was trained; name a copy of those with --base"
        )
    model.unet, model.base = found.model.unet, found.model.base
    moved = found.parts[key] if saved.parts[key] == recorded.name else None
    return saved._replace(parts={**saved.parts, key: moved or saved.parts[key]})


def _as_adapter(folder: str | Path, model: Any) -> tuple[dict[str, str], dict[str, torch.Tensor]]:
    if model.base is None:
        raise ValueError("this model was not built on a base, so an adapter would name none; save it whole")
    if model.unet.device.type != "meta" and model.unet_digest() != model.base.digest:
        raise ValueError(f"the UNet is no longer that of {model.base.name}: it was trained or cast; save it whole")
    if Path(folder).resolve() == Path(model.base.name):
        raise ValueError(f"{folder} is the base, which the adapter needs; save the adapter in another folder")
    return model.base._asdict(), model.adapter_state()

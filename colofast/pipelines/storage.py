"""A saved model: a folder with config.json and model.safetensors.

`save_model` and `load_model` serve the classes in `KINDS`. A model that is not rebuilt from its configuration alone,
such as an adapter, uses the layer beneath them: `write_folder`, `read_description` and `read_folder_weights`.
"""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from colofast.files import read_versioned_json, staged, write_versioned_json
from colofast.models import ColoDiff, ColoDiffConfig, EndoGen, EndoGenConfig, VQTokenizer, VQTokenizerConfig
from colofast.models.checkpoints import read_weights

FORMAT, VERSION = "colofast model", 3
_VERSION_WITHOUT_PARTS = 2  # written where it will do, so that more releases open the model
PARTS_FOLDER = "parts"  # frozen parts inside the model's own folder, each recorded as "./parts/<key>"
FROZEN_KEYS = ("vae", "tokenizer", "svd", "image_encoder")  # of config.json; "base" holds one too, as its "name"
CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"


class Kind(NamedTuple):
    model: Any  # has `config`, and is built by `model(config)` and `model.from_weights(config, weights)`
    config: Any  # a dataclass
    autoencoder: str | None  # the key of config.json, and the option, that names it; None if it generates no video


KINDS = {
    "ColoDiff": Kind(ColoDiff, ColoDiffConfig, "vae"),
    "EndoGen": Kind(EndoGen, EndoGenConfig, "tokenizer"),
    "VQTokenizer": Kind(VQTokenizer, VQTokenizerConfig, None),
}


class SavedModel(NamedTuple):
    model: Any
    vae_name: str  # the folder or Hub id of its frozen autoencoder, which for EndoGen is the tokenizer
    fps: float


def kind_name(model: Any) -> str:
    return next(name for name, kind in KINDS.items() if isinstance(model, kind.model))


def save_model(folder: str | Path, model: Any, vae_name: str = "", fps: float = 0.0, overwrite: bool = False) -> None:
    """Write the two files into `folder`, with the weights in their present dtype."""
    write_folder(folder, *describe_model(model, vae_name, fps), overwrite)


def describe_model(model: Any, vae_name: str, fps: float) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The fields and weights for `write_folder`."""
    name = kind_name(model)
    kind, weights = KINDS[name], model.state_dict()
    with torch.device("meta"):
        if foreign := sorted(weights.keys() ^ kind.model(model.config).state_dict().keys()):
            raise ValueError(f"the model would not load again because of {foreign[0]}; merge or remove adapters first")
    fields: dict[str, Any] = {"model_class": name, "model": asdict(model.config)}
    if kind.autoencoder:
        fields = {"pipeline_class": f"{name}Pipeline", **fields, kind.autoencoder: vae_name, "fps": fps}
    return fields, weights


def load_model(folder: str | Path, expected: str | None = None) -> SavedModel:
    """The model in fp32 on the CPU, without its autoencoder. `expected` is the only class that will do."""
    fields = read_description(folder, expected)
    with reading_description(folder):
        if fields["model_class"] not in KINDS:
            raise ValueError(f"this release has no model class {fields['model_class']!r}")
        kind = KINDS[fields["model_class"]]
        config = kind.config(**fields["model"])
        recorded = (str(fields[kind.autoencoder]), float(fields["fps"])) if kind.autoencoder else ("", 0.0)
    weights = read_folder_weights(folder)
    try:
        return SavedModel(kind.model.from_weights(config, weights), *recorded)
    except ValueError as error:
        raise ValueError(f"the weights in {folder} do not fit its {CONFIG_FILE}: {error}") from error


def write_folder(
    folder: str | Path, fields: Mapping[str, Any], weights: Mapping[str, Tensor], overwrite: bool = False
) -> None:
    """Neither file appears until both are whole, and other files are left alone.

    `fields` holds "model_class", the configuration as "model", and "pipeline_class" if `load` is to open it.
    """
    config = dict(fields["model"])
    if "attributes" in config:  # a list, because their order is that of the class tables, and JSON tools sort keys
        config["attributes"] = [{"name": name, "values": values} for name, values in config["attributes"].items()]
    has_parts = any(name == inside(key) for key, name in frozen_names(fields).items())
    version = VERSION if has_parts else _VERSION_WITHOUT_PARTS
    with (
        staged(Path(folder, CONFIG_FILE), overwrite=overwrite) as config_path,
        staged(Path(folder, WEIGHTS_FILE), overwrite=overwrite) as weights_path,
    ):
        write_versioned_json(config_path, FORMAT, version, {**fields, "model": config})
        save_file({name: value.contiguous() for name, value in weights.items()}, weights_path)
        shutil.copymode(config_path, weights_path)  # safetensors makes its file private, whatever the umask


def read_description(folder: str | Path, expected: str | None = None) -> dict[str, Any]:
    """The fields that `write_folder` was given, with the whole path of each part that is inside `folder`."""
    if not Path(folder, CONFIG_FILE).exists():
        raise ValueError(f"{folder} is not a model folder or a run: it has no {CONFIG_FILE}")
    fields = read_versioned_json(Path(folder, CONFIG_FILE), FORMAT, VERSION)
    with reading_description(folder):
        found, config = str(fields["model_class"]), dict(fields["model"])
        if "attributes" in config:
            config["attributes"] = {attribute["name"]: attribute["values"] for attribute in config["attributes"]}
        own = (key for key, name in frozen_names(fields).items() if name == inside(key))
        fields = with_frozen_names(fields, {key: str(Path(folder, PARTS_FOLDER, key).resolve()) for key in own})
    if expected not in (None, found):
        raise ValueError(f"{folder} holds a model of class {found}, and this needs {expected}")
    return fields | {"model_class": found, "model": config}


def inside(key: str) -> str:
    return f"./{PARTS_FOLDER}/{key}"


def frozen_names(fields: Mapping[str, Any]) -> dict[str, str]:
    names = {key: str(fields[key]) for key in FROZEN_KEYS if fields.get(key)}
    return names | ({"base": fields["base"]["name"]} if "base" in fields else {})


def with_frozen_names(fields: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {**fields, **names} | ({"base": {**fields["base"], "name": names["base"]}} if "base" in names else {})


def read_folder_weights(folder: str | Path) -> dict[str, Tensor]:
    return read_weights(Path(folder, WEIGHTS_FILE))


@contextmanager
def reading_description(folder: str | Path) -> Iterator[None]:
    """Turns a missing or unusable field of config.json into a ValueError that names the file."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{Path(folder, CONFIG_FILE)} is damaged: {error} is missing") from error
    except (TypeError, ValueError) as error:
        raise ValueError(f"{Path(folder, CONFIG_FILE)} cannot be used: {error}") from error

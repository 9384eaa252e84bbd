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

FORMAT, VERSION = "colofast model", 2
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
    name = kind_name(model)
    kind, weights = KINDS[name], model.state_dict()
    with torch.device("meta"):
        if foreign := sorted(weights.keys() ^ kind.model(model.config).state_dict().keys()):
            raise ValueError(f"the model would not load again because of {foreign[0]}; merge or remove adapters first")
    fields: dict[str, Any] = {"model_class": name, "model": asdict(model.config)}
    if kind.autoencoder:
        fields = {"pipeline_class": f"{name}Pipeline", **fields, kind.autoencoder: vae_name, "fps": fps}
    write_folder(folder, fields, weights, overwrite)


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
    with (
        staged(Path(folder, CONFIG_FILE), overwrite=overwrite) as config_path,
        staged(Path(folder, WEIGHTS_FILE), overwrite=overwrite) as weights_path,
    ):
        write_versioned_json(config_path, FORMAT, VERSION, {**fields, "model": config})
        save_file({name: value.contiguous() for name, value in weights.items()}, weights_path)
        shutil.copymode(config_path, weights_path)  # safetensors makes its file private, whatever the umask


def read_description(folder: str | Path, expected: str | None = None) -> dict[str, Any]:
    """The fields that `write_folder` was given."""
    if not Path(folder, CONFIG_FILE).exists():
        raise ValueError(f"{folder} is not a model folder or a run: it has no {CONFIG_FILE}")
    fields = read_versioned_json(Path(folder, CONFIG_FILE), FORMAT, VERSION)
    with reading_description(folder):
        found, config = str(fields["model_class"]), dict(fields["model"])
        if "attributes" in config:
            config["attributes"] = {attribute["name"]: attribute["values"] for attribute in config["attributes"]}
    if expected not in (None, found):
        raise ValueError(f"{folder} holds a model of class {found}, and this needs {expected}")
    return fields | {"model_class": found, "model": config}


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

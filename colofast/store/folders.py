"""The format of a saved model: a folder with config.json and model.safetensors."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from colofast.files import read_versioned_json, staged, write_versioned_json
from colofast.models.base import read_weights

FORMAT, VERSION = "colofast model", 3
_VERSION_WITHOUT_PARTS = 2  # written where it will do, so that more releases open the model
PARTS_FOLDER = "parts"  # frozen parts inside the model's own folder, each recorded as "./parts/<key>"
CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"


def inside(key: str) -> str:
    return f"./{PARTS_FOLDER}/{key}"


def _inner_parts(fields: Mapping[str, Any]) -> list[str]:
    """A part is recorded under its own key by its name, and an adapter's base by its name and a digest."""
    return [key for key, value in fields.items() if (value["name"] if key == "base" else value) == inside(key)]


def write_folder(
    folder: str | Path, fields: Mapping[str, Any], weights: Mapping[str, Tensor], overwrite: bool = False
) -> None:
    """Neither file appears until both are whole, and other files are left alone."""
    config = dict(fields["model"])
    if "attributes" in config:  # a list, because their order is that of the class tables, and JSON tools sort keys
        config["attributes"] = [{"name": name, "values": values} for name, values in config["attributes"].items()]
    version = VERSION if _inner_parts(fields) else _VERSION_WITHOUT_PARTS
    with (
        staged(Path(folder, CONFIG_FILE), overwrite=overwrite) as config_path,
        staged(Path(folder, WEIGHTS_FILE), overwrite=overwrite) as weights_path,
    ):
        write_versioned_json(config_path, FORMAT, version, {**fields, "model": config})
        save_file({name: value.contiguous() for name, value in weights.items()}, weights_path)
        shutil.copymode(config_path, weights_path)  # safetensors makes its file private, whatever the umask


def read_description(folder: str | Path) -> dict[str, Any]:
    """The fields that `write_folder` was given, with the whole path of each part that is inside `folder`."""
    if not Path(folder, CONFIG_FILE).exists():
        raise ValueError(f"{folder} is not a model folder or a run: it has no {CONFIG_FILE}")
    fields = read_versioned_json(Path(folder, CONFIG_FILE), FORMAT, VERSION)
    with reading_description(folder):
        found, config = str(fields["model_class"]), dict(fields["model"])
        if "attributes" in config:
            config["attributes"] = {attribute["name"]: attribute["values"] for attribute in config["attributes"]}
        for key in _inner_parts(fields):
            path = str(Path(folder, PARTS_FOLDER, key).resolve())
            fields[key] = fields[key] | {"name": path} if key == "base" else path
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

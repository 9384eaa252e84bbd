"""A saved model: a folder with config.json and model.safetensors."""

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from colofast.files import read_versioned_json, staged, write_versioned_json
from colofast.models import ColoDiff, ColoDiffConfig
from colofast.models.checkpoints import read_weights

FORMAT, VERSION = "colofast model", 1
CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"


class SavedModel(NamedTuple):
    model: ColoDiff
    vae_name: str
    fps: float


def save_model(folder: str | Path, model: ColoDiff, vae_name: str, fps: float, overwrite: bool = False) -> None:
    """Write the two files into `folder`. Neither appears until both are whole, and other files are left alone."""
    config = asdict(model.config)
    # A list, because the order of attributes is that of the prototype tables, and JSON tools sort keys.
    config["attributes"] = [{"name": name, "values": values} for name, values in model.config.attributes.items()]
    fields = {
        "pipeline_class": "ColoDiffPipeline",
        "model_class": "ColoDiff",
        "model": config,
        "vae": vae_name,
        "fps": fps,
    }
    weights = model.state_dict()
    with torch.device("meta"):
        if foreign := sorted(weights.keys() ^ ColoDiff(model.config).state_dict().keys()):
            raise ValueError(f"the model would not load again because of {foreign[0]}; merge or remove adapters first")
    with (
        staged(Path(folder, CONFIG_FILE), overwrite=overwrite) as config_path,
        staged(Path(folder, WEIGHTS_FILE), overwrite=overwrite) as weights_path,
    ):
        write_versioned_json(config_path, FORMAT, VERSION, fields)
        save_file({name: value.contiguous() for name, value in weights.items()}, weights_path)
        shutil.copymode(config_path, weights_path)  # safetensors makes its file private, whatever the umask


def load_model(folder: str | Path) -> SavedModel:
    """The model in fp32 on the CPU, without its VAE."""
    config_path = Path(folder, CONFIG_FILE)
    fields = read_versioned_json(config_path, FORMAT, VERSION)
    try:
        if fields["model_class"] != "ColoDiff":
            raise ValueError(f"this release has no model class {fields['model_class']!r}")
        attributes = {attribute["name"]: attribute["values"] for attribute in fields["model"]["attributes"]}
        config = ColoDiffConfig(**fields["model"] | {"attributes": attributes})
        vae_name, fps = str(fields["vae"]), float(fields["fps"])
    except KeyError as error:
        raise ValueError(f"{config_path} is damaged: {error} is missing") from error
    except (TypeError, ValueError) as error:
        raise ValueError(f"{config_path} cannot be used: {error}") from error
    weights = read_weights(Path(folder, WEIGHTS_FILE))
    try:
        return SavedModel(ColoDiff.from_weights(config, weights), vae_name, fps)
    except ValueError as error:
        raise ValueError(f"the weights in {folder} do not fit its {CONFIG_FILE}: {error}") from error

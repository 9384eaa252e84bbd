"""Weights to start from or to convert, wherever they are."""

from pathlib import Path

from colofast.data.dataset import DEFAULT_FPS
from colofast.models import DEFAULT_VAE, ColoDiff
from colofast.pipelines import SavedModel, load_model
from colofast.pipelines.loading import model_folder

_FILE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")


def is_checkpoint_file(source: str) -> bool:
    """Goes by the suffix too, so that a mistyped file name is not taken for a Hub id."""
    path = Path(source)
    return path.is_file() or (path.suffix.lower() in _FILE_SUFFIXES and not path.is_dir())


def open_weights(source: str, num_heads: int | None = None) -> SavedModel:
    """A run, a model folder, a Hub id, or a Latte or Endora file."""
    if is_checkpoint_file(source):
        return SavedModel(ColoDiff.from_checkpoint(source, num_heads), DEFAULT_VAE, DEFAULT_FPS)
    return load_model(model_folder(source))

"""Weights to start from or to convert, wherever they are."""

from colofast.data.dataset import DEFAULT_FPS
from colofast.models import DEFAULT_VAE, ColoDiff
from colofast.pipelines import SavedModel, load_model
from colofast.pipelines.sources import is_checkpoint_file, model_folder


def open_weights(source: str, num_heads: int | None = None) -> SavedModel:
    """A run, a model folder, a Hub id, or a Latte or Endora file."""
    if is_checkpoint_file(source):
        return SavedModel(ColoDiff.from_checkpoint(source, num_heads), DEFAULT_VAE, DEFAULT_FPS)
    return load_model(model_folder(source), "ColoDiff")

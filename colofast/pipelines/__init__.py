"""A condition in, frames out."""

from colofast.pipelines.colodiff import Clips, ColoDiffPipeline
from colofast.pipelines.loading import load
from colofast.pipelines.storage import SavedModel, load_model, save_model

__all__ = ["Clips", "ColoDiffPipeline", "SavedModel", "load", "load_model", "save_model"]

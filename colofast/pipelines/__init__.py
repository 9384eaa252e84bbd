"""A condition in, frames out."""

from colofast.pipelines.base import Clips, Pipeline
from colofast.pipelines.colodiff import ColoDiffPipeline
from colofast.pipelines.loading import load
from colofast.pipelines.storage import SavedModel, load_model, save_model

__all__ = ["Clips", "ColoDiffPipeline", "Pipeline", "SavedModel", "load", "load_model", "save_model"]

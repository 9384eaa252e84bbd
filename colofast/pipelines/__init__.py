"""A condition in, frames out."""

from colofast.pipelines.base import Clips, Pipeline
from colofast.pipelines.colodiff import ColoDiffPipeline
from colofast.pipelines.depthpilot import DepthPilotPipeline
from colofast.pipelines.endogen import EndoGenPipeline
from colofast.pipelines.importing import load_tokenizer
from colofast.pipelines.loading import load
from colofast.pipelines.storage import SavedModel, load_model, save_model
from colofast.pipelines.stream import Stream

__all__ = [
    "Clips",
    "ColoDiffPipeline",
    "DepthPilotPipeline",
    "EndoGenPipeline",
    "Pipeline",
    "SavedModel",
    "Stream",
    "load",
    "load_model",
    "load_tokenizer",
    "save_model",
]

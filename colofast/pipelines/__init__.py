"""A condition in, frames out."""

from colofast.pipelines.base import Clips, Pipeline
from colofast.pipelines.colodiff.pipeline import ColoDiffPipeline
from colofast.pipelines.colodiff.stream import Stream
from colofast.pipelines.depthpilot.pipeline import DepthPilotPipeline
from colofast.pipelines.endogen.pipeline import EndoGenPipeline, load_tokenizer
from colofast.pipelines.loading import load

__all__ = [
    "Clips",
    "ColoDiffPipeline",
    "DepthPilotPipeline",
    "EndoGenPipeline",
    "Pipeline",
    "Stream",
    "load",
    "load_tokenizer",
]

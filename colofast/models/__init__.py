"""The generators, their frozen parts, and their checkpoints."""

from colofast.models.base import Model
from colofast.models.codec import FrameCodec, PixelCodec
from colofast.models.colodiff import ColoDiff
from colofast.models.depthpilot.model import DepthPilot
from colofast.models.endogen.model import EndoGen
from colofast.models.tokenizer.model import VQTokenizer
from colofast.specs.colodiff import ColoDiffConfig
from colofast.specs.depthpilot import DepthPilotConfig
from colofast.specs.endogen import EndoGenConfig
from colofast.specs.tokenizer import VQTokenizerConfig

__all__ = [
    "ColoDiff",
    "ColoDiffConfig",
    "DepthPilot",
    "DepthPilotConfig",
    "EndoGen",
    "EndoGenConfig",
    "FrameCodec",
    "Model",
    "PixelCodec",
    "VQTokenizer",
    "VQTokenizerConfig",
]

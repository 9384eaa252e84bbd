"""The generators, their configurations, and their checkpoints."""

from colofast.models.codec import DEFAULT_VAE, FrameCodec, PixelCodec, latent_size
from colofast.models.colodiff import ColoDiff
from colofast.models.colodiff_config import ColoDiffConfig
from colofast.models.depthpilot import DepthPilot
from colofast.models.depthpilot_config import DepthPilotConfig
from colofast.models.endogen import EndoGen
from colofast.models.endogen_config import EndoGenConfig
from colofast.models.tokenizer import VQTokenizer
from colofast.models.tokenizer_config import VQTokenizerConfig

__all__ = [
    "DEFAULT_VAE",
    "ColoDiff",
    "ColoDiffConfig",
    "DepthPilot",
    "DepthPilotConfig",
    "EndoGen",
    "EndoGenConfig",
    "FrameCodec",
    "PixelCodec",
    "VQTokenizer",
    "VQTokenizerConfig",
    "latent_size",
]

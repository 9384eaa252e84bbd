"""The generators, their configurations, and their checkpoints."""

from colofast.models.codec import DEFAULT_VAE, FrameCodec, latent_size
from colofast.models.colodiff import ColoDiff
from colofast.models.colodiff_config import ColoDiffConfig

__all__ = ["DEFAULT_VAE", "ColoDiff", "ColoDiffConfig", "FrameCodec", "latent_size"]

"""One training loop, and one objective per model."""

from colofast.training.colodiff import ColoDiffRecipe, train_colodiff
from colofast.training.depthpilot import DepthPilotRecipe, train_depthpilot
from colofast.training.endogen import EndoGenRecipe, train_endogen
from colofast.training.tokenizer import TokenizerRecipe, train_tokenizer

__all__ = [
    "ColoDiffRecipe",
    "DepthPilotRecipe",
    "EndoGenRecipe",
    "TokenizerRecipe",
    "train_colodiff",
    "train_depthpilot",
    "train_endogen",
    "train_tokenizer",
]

"""One training loop, and one objective per model."""

from colofast.training.colodiff import ColoDiffRecipe, train_colodiff
from colofast.training.depthpilot import DepthPilotRecipe, train_depthpilot

__all__ = ["ColoDiffRecipe", "DepthPilotRecipe", "train_colodiff", "train_depthpilot"]

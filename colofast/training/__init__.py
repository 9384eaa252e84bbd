"""One training loop, and one objective per model."""

from colofast.training.colodiff import ColoDiffRecipe, train_colodiff

__all__ = ["ColoDiffRecipe", "train_colodiff"]

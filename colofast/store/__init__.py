"""Saved models: one reader and one writer, for every model and its parts."""

from colofast.store.models import SavedModel, load_model, save_model

__all__ = ["SavedModel", "load_model", "save_model"]

"""Saved models: one reader and one writer, for every model and its parts."""

from colofast.store.lineage import STATE_FORMAT, Lineage, as_record, inherited, state_file, trace_lineage
from colofast.store.models import SavedModel, load_model, open_base, save_model
from colofast.store.sources import is_imported, public_name

__all__ = [
    "STATE_FORMAT",
    "Lineage",
    "SavedModel",
    "as_record",
    "inherited",
    "is_imported",
    "load_model",
    "open_base",
    "public_name",
    "save_model",
    "state_file",
    "trace_lineage",
]

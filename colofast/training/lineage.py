"""Whose video a model has learnt from, as far as its run recorded."""

import filecmp
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from colofast.files import read_versioned_json
from colofast.pipelines.sources import built_in
from colofast.pipelines.storage import CONFIG_FILE, WEIGHTS_FILE
from colofast.training.run_folder import FORMAT_NAME, FORMAT_VERSION

_EARLIER_MODELS = ("init", "base", "tokenizer")


@dataclass
class Lineage:
    training_groups: set[str] = field(default_factory=set)
    held_out_groups: set[str] = field(default_factory=set)  # by the model's own run
    complete: bool = False  # whether there can be no other training group


def state_file(folder: Path) -> Path | None:
    """The state.json that was saved with the very weights in `folder`, which someone may since have replaced."""
    weights = folder / WEIGHTS_FILE
    for state in [*folder.glob("state.json"), *sorted(folder.glob("checkpoints/step-*/state.json"), reverse=True)]:
        saved = state.with_name(WEIGHTS_FILE)
        if weights.is_file() and saved.is_file() and filecmp.cmp(weights, saved):
            return state
    return None


def trace_lineage(model: str | Path | None) -> Lineage:
    """A Hub id, a built-in name or a converted model has no record."""
    path = state_file(Path(model).expanduser()) if model and not built_in(model) else None
    if path is None:
        return Lineage()
    state = read_versioned_json(path, FORMAT_NAME, FORMAT_VERSION)
    recipe, data = state.get("recipe", {}), state.get("data", {})
    inherited = data.get("inherited", {"groups": [], "complete": not any(map(recipe.get, _EARLIER_MODELS))})
    groups = {*data.get("training_groups", ()), *inherited["groups"]}
    return Lineage(groups, set(data.get("held_out_groups", ())), "training_groups" in data and inherited["complete"])


def inheritance(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """What a new run records of the models behind it. Later on they may have moved, or been trained afresh."""
    groups: set[str] = set()
    complete = True
    for part in filter(recipe.get, _EARLIER_MODELS):
        earlier = trace_lineage(recipe[part])
        is_published_tokenizer = part == "tokenizer" and not Path(recipe[part], CONFIG_FILE).exists()
        groups |= earlier.training_groups
        complete &= earlier.complete or is_published_tokenizer  # that is taken on trust, as a VAE is
    return {"groups": sorted(groups), "complete": complete}

"""Whose video a model has learnt from, as far as its run recorded."""

import filecmp
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from colofast.data.columns import identifying
from colofast.data.provenance import NOTHING, Learnt
from colofast.files import read_versioned_json
from colofast.store.folders import CONFIG_FILE, WEIGHTS_FILE
from colofast.store.sources import built_in

STATE_FORMAT = "colofast-training-state", 3  # the name and version of state.json
_EARLIER_MODELS = ("init", "base", "tokenizer")


@dataclass
class Lineage:
    learnt: Learnt = field(default_factory=Learnt)  # by it and by the models behind it
    held_out_groups: set[str] = field(default_factory=set)  # this and the rest are of the model's own run
    data: str | None = None  # where its clips were
    reading: dict[str, Any] = field(default_factory=dict)  # the options that it read them with
    has_judged_classes: bool | None = None  # release 0.2 made a class of every column; None where there is no run

    def check_shareable(self, attributes: Mapping[str, Collection[str]], advice: str) -> None:
        # Imported models have any number of classes under "label", with any names.
        suspects = {
            name: own for name, own in attributes.items() if name != "label" or self.has_judged_classes is False
        }
        if not self.has_judged_classes and (found := identifying(suspects)):
            raise ValueError(f"the model's classes {', '.join(found)} identify people, and would be shared; {advice}")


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
    state = read_versioned_json(path, *STATE_FORMAT)
    recipe, data = state.get("recipe", {}), state.get("data", {})
    learnt = _from_record(data["learnt"]) if "learnt" in data else _by_names_alone(recipe, data)
    judged = "reading" in data or bool(recipe.get("attributes"))
    return Lineage(learnt, set(data.get("held_out_groups", ())), data.get("path"), data.get("reading", {}), judged)


def inherited(recipe: Mapping[str, Any]) -> Learnt:
    """What a new run records of the models behind it. Later on they may have moved, or been trained afresh."""
    learnt = NOTHING
    for part in filter(recipe.get, _EARLIER_MODELS):
        is_published_tokenizer = part == "tokenizer" and not Path(recipe[part], CONFIG_FILE).exists()
        if not is_published_tokenizer:  # that is taken on trust, as a VAE is
            learnt |= trace_lineage(recipe[part]).learnt
    return learnt


def as_record(learnt: Learnt) -> dict[str, Any]:
    return {name: sorted(value) if isinstance(value, frozenset) else value for name, value in asdict(learnt).items()}


def _from_record(record: Mapping[str, Any]) -> Learnt:
    return Learnt(frozenset(record["seals"]), record["all_seals"], frozenset(record["groups"]), record["all_groups"])


def _by_names_alone(recipe: Mapping[str, Any], data: Mapping[str, Any]) -> Learnt:
    """Of a run that began before version 3. It did not follow generated clips back to their patients."""
    earlier = data.get("inherited", {"groups": [], "complete": not any(map(recipe.get, _EARLIER_MODELS))})
    groups = frozenset({*data.get("training_groups", ()), *earlier["groups"]})
    complete = "training_groups" in data and earlier["complete"]
    return Learnt(groups=groups, all_groups=complete and not any(name.startswith("synthetic-") for name in groups))

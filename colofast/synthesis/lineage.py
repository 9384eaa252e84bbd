"""Whose video a model has learnt from, as far as its run and the runs behind it recorded."""

from dataclasses import dataclass, field
from pathlib import Path

from colofast.files import read_versioned_json
from colofast.pipelines.sources import built_in
from colofast.training.run_folder import FORMAT_NAME, FORMAT_VERSION


@dataclass
class Lineage:
    training_groups: set[str] = field(default_factory=set)
    held_out_groups: set[str] = field(default_factory=set)  # by the model's own run
    complete: bool = False  # whether there can be no other training group


def trace_lineage(model: str | Path | None, descendants: frozenset[Path] = frozenset()) -> Lineage:
    """Follows `--init`, `--base` and `--tokenizer`. A Hub id or a converted model has no record."""
    if not model or built_in(model) or (folder := Path(model).expanduser().resolve()) in descendants:
        return Lineage()
    states = sorted(folder.glob("checkpoints/step-*/state.json")) or list(folder.glob("state.json"))
    if not states:
        return Lineage()
    state = read_versioned_json(states[-1], FORMAT_NAME, FORMAT_VERSION)
    recipe, data = state.get("recipe", {}), state.get("data", {})
    lineage = Lineage(set(data.get("training_groups", ())), set(data.get("held_out_groups", ())))
    lineage.complete = "training_groups" in data
    for part in filter(recipe.get, ("init", "base", "tokenizer")):
        earlier = trace_lineage(recipe[part], descendants | {folder})
        lineage.training_groups |= earlier.training_groups
        lineage.complete &= earlier.complete or part == "tokenizer"  # a published one is taken on trust, as a VAE is
    return lineage


def public_name(model: str | Path) -> str:
    """A Hub id or a built-in name as it is, and a path's last part: the rest can name people and places."""
    path = Path(model).expanduser()
    return path.resolve().name if path.exists() or path.is_absolute() else str(model)

"""A run's recipe, from the options, a config file and what a resumed run recorded."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from colofast.options.declaring import options_of
from colofast.options.training import Recipe
from colofast.specs import ModelSpec
from colofast.training.config_files import read_config, under
from colofast.training.runs.folder import RunFolder

# A run that does not record one of these began before it existed, and must go on seeing its clips as it did.
_AS_BEFORE: dict[str, Any] = {"clean": False, "layout": "plain", "screen": "none", "reads_as_before": True}


def recipe_for(spec: ModelSpec, run: RunFolder, options: Mapping[str, Any], config: str | Path | None) -> Recipe:
    """The options over a config file's, over the defaults or, for a resumed run, over those that it recorded."""
    declared, recorded = options_of(spec.options), run.resumed.state.recipe if run.resumed else {}
    if unknown := sorted(options.keys() - (declared.keys() - {"reads_as_before"})):
        raise ValueError(f"unknown option {unknown[0]!r}; use {', '.join(declared)}")
    if recorded.keys() - declared.keys():
        raise ValueError(f"{run.path} is a run of another kind of model; resume it with that model's command")
    recorded = asdict(spec.options(**_AS_BEFORE | recorded)) if recorded else {}  # newer options had their defaults
    given = {name: value for name, value in options.items() if value is not None}
    given |= {name: str(value) for name, value in given.items() if isinstance(value, Path)}  # it is stored as JSON
    given |= {name: ",".join(value) for name, value in given.items() if isinstance(value, list | tuple)}
    if {"steps", "epochs"} <= given.keys():
        raise ValueError("give --steps or --epochs, not both")
    given = under(given, read_config(config, spec) if config else {})
    for name in sorted(given.keys() & recorded.keys()):
        if given[name] != recorded[name] and not declared[name].may_change:
            raise ValueError(
                f"{run.path} was trained with {name} {recorded[name]}, and cannot resume with {given[name]}; "
                f"to change that, start a new run with --init {run.path}"
            )
    recipe = spec.options(**(recorded | given))
    if run.resumed and not recipe.epochs and recipe.steps < run.resumed.state.step:
        raise ValueError(f"{run.path} is already at step {run.resumed.state.step}; ask for more --steps")
    return recipe

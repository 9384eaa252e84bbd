"""A run's recipe: the options, over a TOML file's, over what a resumed run recorded.

The files in configs/ hold the papers' settings and ablations.
"""

import tomllib
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from colofast.options import Option, Recipe, options_of
from colofast.specs import ModelSpec
from colofast.training.runs.folder import RunFolder

FOLDER = Path(__file__).with_name("configs")
_TOML_TYPES = (bool, int, float, str)
# A run that does not record one of these began before it existed, and must go on seeing its clips as it did.
_AS_BEFORE: dict[str, Any] = {"clean": False, "layout": "plain", "screen": "none", "reads_as_before": True}


def recipe_for(spec: ModelSpec, run: RunFolder, options: Mapping[str, Any], config: str | Path | None) -> Recipe:
    """The options over a config file's, over the defaults or, for a resumed run, over those that it recorded."""
    declared, recorded = options_of(spec.options), run.resumed.state.recipe if run.resumed else {}
    if unknown := sorted(options.keys() - _settable(spec).keys()):
        raise ValueError(f"unknown option {unknown[0]!r}; use {', '.join(_settable(spec))}")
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


def shipped_configs() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


def read_config(name: str | Path, spec: ModelSpec) -> dict[str, Any]:
    """The options in a shipped config or a file, each checked against its declared type."""
    path = _find(str(name), Path())
    options, declared = _read(path, ()), _settable(spec)
    if (meant_for := options.pop("model", spec.command)) != spec.command:
        raise ValueError(f"the config {name} is for `colofast train {meant_for}`, not {spec.command}")
    for key, value in options.items():
        if key not in declared:
            raise ValueError(f"{path} has the unknown option {key!r}; use {', '.join(declared)}")
        kinds = (
            [str] if declared[key].choices else [kind for kind in declared[key].kinds if kind in _TOML_TYPES] or [str]
        )
        if type(value) not in kinds and not (type(value) is int and float in kinds):
            raise ValueError(f"{path} gives {key} as {value!r}; it takes {' or '.join(k.__name__ for k in kinds)}")
    return options


def under(options: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """`options` over `config`. Of alternatives, such as --init and --preset, one that is given displaces the rest."""
    alternatives = {"preset": ("init", "base"), "init": ("preset",), "base": ("preset",)}
    alternatives |= {"epochs": ("steps",), "steps": ("epochs",)}
    kept = {key: value for key, value in config.items() if not options.keys() & alternatives.get(key, ())}
    return kept | dict(options)


def _settable(spec: ModelSpec) -> dict[str, Option]:
    return {name: option for name, option in options_of(spec.options).items() if name != "reads_as_before"}


def _find(name: str, beside: Path) -> Path:
    if name in shipped_configs():
        return FOLDER / f"{name}.toml"
    if not (beside / name).is_file():
        raise ValueError(f"there is no config {name}; name a TOML file, or one of {', '.join(shipped_configs())}")
    return beside / name


def _read(path: Path, extended_by: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in extended_by:
        raise ValueError(f"the config {path} extends itself")
    try:
        options = {key.replace("-", "_"): value for key, value in tomllib.loads(path.read_text("utf-8-sig")).items()}
    except ValueError as error:
        raise ValueError(f"cannot read the config {path}: {error}") from error
    if "extends" not in options:
        return options
    parent = _find(str(options.pop("extends")), path.parent)
    return under(options, _read(parent, (*extended_by, path.resolve())))

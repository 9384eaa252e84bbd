"""TOML files of training options. Those in configs/ hold the papers' settings and ablations."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from colofast.options.declaring import options_of
from colofast.specs import ModelSpec

FOLDER = Path(__file__).with_name("configs")
_TOML_TYPES = (bool, int, float, str)


def shipped_configs() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


def read_config(name: str | Path, spec: ModelSpec) -> dict[str, Any]:
    """The options in a shipped config or a file, each checked against its declared type."""
    path = _find(str(name), Path())
    options, declared = _read(path, ()), options_of(spec.options)
    if (meant_for := options.pop("model", spec.command)) != spec.command:
        raise ValueError(f"the config {name} is for `colofast train {meant_for}`, not {spec.command}")
    for key, value in options.items():
        if key not in declared or key == "reads_as_before":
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

"""Options as the fields of a frozen dataclass."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin


@dataclass(frozen=True)
class Option:
    name: str
    hint: Any
    default: Any
    help: str = ""  # without it, no command has the option
    shown: object = None  # the default as the help gives it, where its value does not say it
    least: float | None = None  # of a number, or of each entry of a tuple
    most: float = math.inf
    may_change: bool = False  # when a run resumes
    argument: str = ""  # the pipeline's name for a sampling option, if it has another
    is_private: bool = False  # a path, which can name a patient, and stays out of the files that are written
    is_per_clip: bool = False  # a dataset takes it from its source clips

    @property
    def kinds(self) -> list[Any]:
        """The types that it takes besides None. The first is the command line's."""
        members = get_args(self.hint) if get_origin(self.hint) in (Union, UnionType) else [self.hint]
        return [kind for kind in members if kind is not NoneType]

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.kinds[0]) if get_origin(self.kinds[0]) is Literal else ()

    def check(self, value: Any) -> None:
        if value is None and NoneType in get_args(self.hint):
            return
        if self.choices and value not in self.choices:
            raise ValueError(f"unknown {self.name} {value!r}; use {', '.join(self.choices)}")
        if self.least is not None:
            check_range(self.name, value, self.least, self.most, Real if float in self.kinds else Integral)


def option(default: Any, help: str = "", **traits: Any) -> Any:
    """A field with the traits of `Option`. A subclass that declares it again keeps those that it does not give."""
    return field(default=default, metadata=traits | ({"help": help} if help else {}))


def options_of(cls: Any) -> dict[str, Option]:
    traits: dict[str, dict[str, Any]] = defaultdict(dict)
    for base in reversed(cls.__mro__):
        for name, each in vars(base).get("__dataclass_fields__", {}).items():
            traits[name] |= each.metadata
    return {each.name: Option(each.name, each.type, each.default, **traits[each.name]) for each in fields(cls)}


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def check_range(name: str, value: Any, least: float, most: float, kind: type = Real) -> None:
    for entry in value if isinstance(value, tuple) else [value]:
        if not (isinstance(entry, kind) and least <= entry < math.inf):  # type: ignore[operator]
            number = "a whole number, " if kind is Integral and not isinstance(entry, kind) else ""
            raise ValueError(f"{name} must be {number}{least} or more, not {entry!r}")
        if entry > most:  # type: ignore[operator]
            raise ValueError(f"{name} must be at most {most:,}, not {entry}")


class Options:
    """Checks each field against its declaration."""

    def __post_init__(self) -> None:
        for name, declared in options_of(type(self)).items():
            declared.check(getattr(self, name))

"""What a spec says, and the register of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, make_dataclass
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from colofast.options import Recipe, Sampling, option, options_of
from colofast.specs.config import ModelConfig


class FrozenPart(NamedTuple):
    """A pretrained network that a model needs, and records by its folder or Hub id."""

    name: str  # its key in config.json, and its option
    title: str
    default: str | None = None
    folders: tuple[str, ...] = (".",)  # those of its own that a shared model takes a copy of
    model: str | None = None  # the name of its spec, if it has one


class Importer(NamedTuple):
    """Other projects' checkpoint files, which the model's `from_released` reads."""

    projects: str
    marker: str  # a weight that only these have
    options: tuple[str, ...] = ()  # what the files do not store, and a user may give


class Release(NamedTuple):
    """A published checkpoint file, which does not store the names of its classes."""

    url: str
    classes: tuple[str, ...]

    @property
    def file_name(self) -> str:
        return self.url.rpartition("/")[2]


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Describes a model to the rest of colofast.

    `model`, `train` and `pipeline` may each be a string, "module:name". It is imported on first use, so that
    `colofast --help` does not wait for torch.

    Attributes:
        name: The `model_class` of its saved folders.
        command: `colofast train COMMAND` trains it.
        summary: The help of that command.
        config: Its configuration. Fields that are declared with a help text become options of the command.
        model: A subclass of `colofast.models.Model`.
        train: A function of `(data, output, **options)`, written with a `colofast.training.Session`.
        recipe: The command's other options.
        pipeline: A subclass of `colofast.pipelines.Pipeline`, or None if the model generates no video.
        sampling: The options that `colofast generate` passes to the pipeline.
        parts: Its frozen parts.
        importer: The files of other projects that it reads.
        built_in: The names that it ships with.
        streams: Whether its pipeline has `stream`.
        fp8: Whether its pipeline can run in fp8.
        follows_depth: Whether its pipeline takes depth and an image in place of a label.
        resizable: Whether the same weights serve another size, through `config.sized` and `model.resized`.
        base_part: For a model that can be saved as an adapter, the frozen part that is also its pretrained base.
    """

    name: str
    command: str
    summary: str
    config: type[ModelConfig]
    model: Any
    train: Any
    recipe: type[Recipe] = Recipe
    pipeline: Any = None
    sampling: type[Sampling] = Sampling
    parts: tuple[FrozenPart, ...] = ()
    importer: Importer | None = None
    built_in: Mapping[str, Path | Release] = field(default_factory=dict)
    streams: bool = False
    fp8: bool = False
    follows_depth: bool = False
    resizable: bool = False
    base_part: str | None = None

    def get(self, role: str) -> Any:
        """Its "model", "train" or "pipeline", imported if need be."""
        found = getattr(self, role)
        return resolve_name(found) if isinstance(found, str) else found

    @cached_property
    def options(self) -> type[Recipe]:
        """The recipe, with a field for each option of the configuration, which is None unless it is given."""
        own = [each for each in options_of(self.config).values() if each.help]
        added = [
            (each.name, each.hint | None, option(None, each.help, shown=each.shown or each.default)) for each in own
        ]
        presets = f"The model's size: {', '.join(self.config.PRESETS)}."
        added.append(("preset", str | None, option(None, presets, shown=self.config.DEFAULT_PRESET)))
        names = {"MODEL_OPTIONS": tuple(each.name for each in own)}
        return make_dataclass(self.recipe.__name__, added, bases=(self.recipe,), namespace=names, frozen=True)

    @property
    def part_options(self) -> dict[str, str]:
        """The title of each frozen part that a user may name in place of the recorded one."""
        return {part.name: part.title for part in self.parts} | ({"base": "base"} if self.base_part else {})

    @property
    def samplers(self) -> tuple[str, ...]:
        return declared.choices if (declared := options_of(self.sampling).get("sampler")) else ()

    @property
    def default_parts(self) -> dict[str, str | None]:
        return {part.name: part.default for part in self.parts}


SPECS: dict[str, ModelSpec] = {}
BUILT_IN: dict[str, Path | Release] = {}


def register(spec: ModelSpec) -> ModelSpec:
    """Makes a model known to `colofast.load`, the store and the commands, and returns `spec`."""
    if any(spec.name == other.name or spec.command == other.command for other in SPECS.values()):
        raise ValueError(f"there is already a model called {spec.name} or {spec.command}; choose other names")
    SPECS[spec.name] = spec
    BUILT_IN.update(spec.built_in)
    return spec


def spec_named(name: str) -> ModelSpec:
    if name not in SPECS:
        raise ValueError(f"this release has no model class {name!r}, only {', '.join(SPECS)}")
    return SPECS[name]


def spec_of(model: Any) -> ModelSpec:
    """Goes by the configuration, so that a subclass or a wrapper has the spec of the model that it is made from."""
    by_config = {spec.config: spec for spec in SPECS.values()}
    for kind in type(getattr(model, "config", None)).__mro__:
        if kind in by_config:
            return by_config[kind]
    raise ValueError(f"a {type(model).__name__} is none of the models {', '.join(SPECS)}")

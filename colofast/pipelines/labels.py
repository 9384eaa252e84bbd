"""From the labels that users write to the indices that models take."""

from collections.abc import Mapping

from colofast.specs import Attributes

Label = str | Mapping[str, str | None] | None


def _known(attributes: Attributes) -> str:
    if not attributes:
        return "this model takes no label: it is unconditional, or follows depth and an image"
    return "this model knows " + "; ".join(f"{name}: {', '.join(values)}" for name, values in attributes.items())


def _owner(value: str, attributes: Attributes) -> str:
    owners = [name for name, values in attributes.items() if value in values]
    if not owners:
        raise ValueError(f"unknown label {value!r}; {_known(attributes)}")
    if len(owners) > 1:
        raise ValueError(f"label {value!r} is ambiguous; write {' or '.join(f'{name}={value}' for name in owners)}")
    return owners[0]


def label_indices(label: Label, attributes: Attributes) -> list[int]:
    """One index for each attribute. An omitted attribute gets its null, which follows its values."""
    if label is None:
        label = {}
    if not isinstance(label, Mapping):
        label = {_owner(str(label), attributes): label}
    chosen = {name: str(value) for name, value in label.items() if value is not None}
    for name, value in chosen.items():
        if name not in attributes:
            raise ValueError(f"unknown attribute {name!r}; {_known(attributes)}")
        if value not in attributes[name]:
            raise ValueError(f"unknown {name} {value!r}; {_known(attributes)}")
    return [values.index(chosen[name]) if name in chosen else len(values) for name, values in attributes.items()]

"""Which column of a label table is the patient, and which may be classes. Values count as well as headers."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from colofast.data import names
from colofast.data.labels import Clip, attributes_of, name_some

NO_PATIENT, FOLDER_PATIENT = "none", "folder"  # values of --patient that name no column

# Headers are compared as `names.plain` has them, less the spaces.
_PERSON = "(?:patient|pat|pt|subject|subj|participant|person)"
_NUMBER = "(?:u?id|identifier|no|nr|num|number|code|key|ref)"
_PATIENT_NUMBER = re.compile(
    rf"(?!pt$){_PERSON}{_NUMBER}?|{_NUMBER}{_PERSON}|pid|{_PERSON}?mrn{_NUMBER}?|(?:medicalrecord|record|hospital|nhs|chart){_NUMBER}"
)
_PATIENT_NAME = re.compile(rf"{_PERSON}?s?(?:full|first|last|given|family|sur|fore)?name")
_VISIT = re.compile(rf"(?:case|exam|examination|visit|encounter|accession){_NUMBER}?|(?:study|procedure){_NUMBER}")
_PERSONAL = re.compile(
    r"\b(dob|birth\w*|born|(?:birth|exam|study|procedure|visit)?date|ssn|address"
    r"|street|city|zip\w*|post ?code|phone|e ?mail|initials|doctor|physician|endoscopist"
    r"|consultant|fellow|resident|by$|^(patient )?age$"
    r"|surgeon|operator|nurse|annotator|insur\w+|notes?|comments?|remarks?|report)\b"
)
_LABEL = re.compile(
    r"\b(label|class|categor|finding|diagnos|disease|patholog|histolog|lesion|modalit|type|grade|stage|score|size"
    r"|location|segment|phase|quality|mm\b|paris|mayo|bbps)"
)
_NUMBERED = re.compile(r"\b(u?id|identifier|no|nr)$")
_MEASURE = re.compile(r"\b(age|bmi|weight|height|width|duration|length|frames|fps|time|year)\b")


def settle_columns(rows: Sequence[Clip], table: Path, patient: str | None, named: Collection[str]) -> list[Clip]:
    """Groups the rows by patient, and keeps as labels only the columns that identify nobody or are `named`."""
    values = attributes_of(rows)
    if patient in (NO_PATIENT, FOLDER_PATIENT):
        own = []
    elif patient:
        own = [_named_column(patient, values, table)]
    else:
        own = _patient_columns(rows, values, table)
    recordings = len({row.group if _has_group(row) else row.video for row in rows})
    suspects = [name for name in values if name not in own and _identifies(name, values[name], recordings)]
    if not patient and not any(map(_has_group, rows)) and all(_VISIT.fullmatch(_bare(name)) for name in own):
        for name in suspects:
            if name not in named and _could_group(name, rows, own):
                raise ValueError(
                    f"{table}: cannot tell whether the column {name!r} names patients; add --patient {name!r} if it "
                    "does, --attributes with its name if it is a class, or else --patient none"
                )
    if not named and suspects:
        warnings.warn(
            f"these columns may identify people, so they are not classes unless --attributes names them: "
            f"{name_some(suspects)}",
            stacklevel=4,
        )
    hidden = {*own, *suspects} - {*named}
    groups = _groups(rows, own, table) if own else [row.group for row in rows]
    return [
        replace(row, group=group, labels={name: value for name, value in row.labels.items() if name not in hidden})
        for row, group in zip(rows, groups, strict=True)
    ]


def identifying(attributes: Mapping[str, Collection[str]]) -> list[str]:
    """Those of a model's attributes that plainly identify people. How many recordings each value had is not known."""
    return [name for name, values in attributes.items() if _identifies(name, values, 100 * len(values))]


def _named_column(patient: str, columns: Collection[str], table: Path) -> str:
    if column := next((name for name in columns if _bare(name) == _bare(patient)), None):
        return column
    raise ValueError(f"{table} has no column {patient!r} for --patient; use {', '.join([*columns, 'folder'])} or none")


def _patient_columns(rows: Sequence[Clip], values: dict[str, tuple[str, ...]], table: Path) -> list[str]:
    """A number comes before a name, which may take several columns, and a name before a visit."""
    for kind in (_PATIENT_NUMBER, _PATIENT_NAME, *([] if any(map(_has_group, rows)) else [_VISIT])):
        found = [name for name in values if kind.fullmatch(_bare(name)) and not _are_findings(name, values[name])]
        if kind is _PATIENT_NUMBER and len({_partition(rows, name) for name in found}) > 1:
            raise ValueError(
                f"{table}: the columns {' and '.join(map(repr, found))} group the videos differently; "
                "name the patient's with --patient"
            )
        if found:
            return found if kind is _PATIENT_NAME else [min(found, key=lambda name: len(values[name]))]
    return []


def _groups(rows: Sequence[Clip], columns: Sequence[str], table: Path) -> list[str]:
    cells = [" ".join(row.labels[name] for name in columns if name in row.labels) for row in rows]
    unknown = {"", "na", "n a", "unknown", "none", "null", "-", "?", '"', "same", "ditto"}
    lacking = [names.plain(cell) in unknown for cell in cells]
    if blank := [str(row.line) for row, lacks in zip(rows, lacking, strict=True) if lacks and not _has_group(row)]:
        raise ValueError(
            f"{table}: the column {columns[0]!r} names no patient on lines {name_some(blank)}; "
            "fill in every row, since merged cells leave all but their first empty"
        )
    if rounded := next((cell for cell in cells if re.fullmatch(r"\d([.,]\d+)?e\+\d+", cell.casefold())), None):
        raise ValueError(f"{table}: a spreadsheet has rounded the patient {rounded}; format that column as text")
    spelling: dict[str, str] = {}
    for cell in sorted(cells):
        spelling.setdefault(_person(cell), cell)
    return [
        row.group if lacks else f"patient {spelling[_person(cell)]}"
        for row, cell, lacks in zip(rows, cells, lacking, strict=True)
    ]


def _identifies(header: str, values: Collection[str], recordings: int) -> bool:
    words = names.plain(header)
    if names.names_anyone(values) or names.are_records(values) or _PERSONAL.search(words):
        return True
    if any(kind.fullmatch(_bare(header)) for kind in (_PATIENT_NUMBER, _PATIENT_NAME, _VISIT)):
        return not _are_findings(header, values)
    if _NUMBERED.search(words) and not re.match("label|class|categor", words):
        return len(values) > 2 and not names.are_clinical(values)
    if _LABEL.search(words):
        return len(values) >= 5 and names.are_full_names(values) and names.may_be_people(values, recordings)
    is_free_text = sum(len(value.split()) for value in values) > 4 * len(values) and len(values) > recordings / 2
    return is_free_text or names.may_be_people(values, recordings)


def _are_findings(header: str, values: Collection[str]) -> bool:
    """These three headers also stand over classes, such as case and control."""
    return _bare(header) in ("case", "name", "subject") and names.are_clinical(values)


def _could_group(column: str, rows: Sequence[Clip], known: Sequence[str]) -> bool:
    """Whether it would join recordings that are now apart, and could be the patient by its header and values."""
    words, values = names.plain(column), {row.labels[column] for row in rows if column in row.labels}
    if (_PERSONAL.search(words) and words != "initials") or _MEASURE.search(words) or names.are_dates(values):
        return False
    apart = defaultdict(set)
    for row in rows:
        if column in row.labels:
            apart[row.labels[column]].add(row.labels.get(known[0]) if known else row.video)
    return any(len(each) > 1 for each in apart.values())


def _partition(rows: Sequence[Clip], column: str) -> tuple[int, ...]:
    numbers: dict[str, int] = {}
    return tuple(numbers.setdefault(_person(row.labels.get(column, "")), len(numbers)) for row in rows)


def _person(cell: str) -> str:
    """`DOE, JANE` is `Jane Doe`, and `MRN 943 476 5910` is `9434765910`."""
    cell = re.sub(r"^(mrn|nhs|patient|pat|pt|id|no|p)[ _#:.-]*(?=\d)", "", cell.casefold())
    if re.fullmatch(r"[\d ./-]+", cell) and len(digits := re.sub(r"\D", "", cell)) > 6:
        cell = digits
    words = names.plain(cell).split()
    return " ".join(words if any(map(str.isdigit, words)) else sorted(words))


def _has_group(row: Clip) -> bool:
    return row.group != row.video


def _bare(header: str) -> str:
    return names.plain(header).replace(" ", "")

"""What a header, a cell or a folder's name looks like: a person, a record, or a word of endoscopy."""

import re
import unicodedata
from collections.abc import Callable, Collection

# Beginnings of words. A value that holds one describes what is seen, and is taken to name nobody.
_CLINICAL = re.compile(
    r"\b(polyp|adenom|hyperpla|serrat|sessil|pedunc|normal|abnormal|health|control|benign|malign|cancer|carcin|tumou?r"
    r"|neopla|dyspla|metapla|lesion|ulcer|erosi|bleed|blood|inflam|\w+itis\b|crohn|barrett|varic|angi[eo][cd]|divert"
    r"|h(a?)emorr|hernia|stenos|strict|atroph|o?esoph|gastr(?!oscop)|stomach|duoden|ile[oua]|ca?ec[ua]|colon(?!oscop)|rect[ua]|sigmoid"
    r"|pylor|antr[ua]|fundus|z.line|mucos|retroflex|resect|biops|dyed?\b|lifted|instrument|snare|forceps|clean|dirty"
    r"|stool|bubble|white.light|narrow.band|nbi\b|wli?\b|bli\b|lci\b|chromo|dissect|knot|needle|sutur|grasp|clipp"
    r"|positive|negative|none\b|unknown|other\b|yes\b|no\b|true\b|false\b|mild\b|moderate|severe|small|medium|large"
    r"|grade|stage|type|class|score|paris|mayo|bbps|nice\b|jnet|kudo|forrest|male\b|female\b|ascend|descend|transvers)"
)
_PATIENT = re.compile(  # pt1 is as often a part, or a tumour's stage
    r"(?<![a-z])(patient|pat|pt(?=\D|\d\d)|subject|subj|participant|mrn|pid)[ _#.-]*(?:id|no|nr)?[ _#.-]*(\d+)"
)
_RECORD = re.compile(r"\d{5}|\w@\w|\.(mp4|avi|mov|mkv|png|jpe?g)$|[a-z]:\\")
_DATE = re.compile(r"\b\d{1,4}[-./]\d{1,2}[-./]\d{2,4}\b|\b\d{1,2}[ -][a-z]{3,9}[ -]\d{2,4}\b|[a-z]{3} \d{1,2},? \d{4}")
_TITLE = re.compile(r"\b(dr|prof|mr|mrs|miss|mme|herr|frau)\b\.? ?[^\W\d_]")
_FILE_OWNER = re.compile(r"p ?\d{2,}|(?!(?:19|20)\d{6})0*[1-9]\d{5,}|[^\W\d_]{2,}(?:[ ,._^-]+[^\W\d_]{2,})+")
_FULL_NAME = re.compile(r"[^\W\d_]+(?:[ ,._^'-]+[^\W\d_]+){1,4}\.?")
_FEW_VALUES, _MANY_VALUES, _FEW_RECORDINGS = 5, 10, 4


def plain(name: str) -> str:
    """The same for every way of typing it: `P-007`, `p7` and `P 7`."""
    letters = "".join(each for each in unicodedata.normalize("NFKD", name) if not unicodedata.combining(each))
    words = re.findall(r"\d+|[^\W\d_]+", letters.casefold())
    return " ".join(word.lstrip("0") or "0" if word.isdigit() else word for word in words) or name


def patient_in(name: str) -> str | None:
    """`patient 7`, of a name such as `Patient07_b.mp4`."""
    match = _PATIENT.search(name.casefold())
    return plain(f"{match[1]} {match[2]}") if match else None


def owner_of_file(name: str) -> str | None:
    """What a name begins with if that could be a person: `DOE_JANE_20210301.mp4`, `4001235_a.mp4` or `P07_1.mp4`."""
    match = _FILE_OWNER.match(re.sub(r"\.\w{2,4}$", "", name.casefold()))
    words = [word for word in plain(match[0]).split() if not is_clinical(word)] if match else []
    return " ".join(words) if match and (len(words) > 1 or match[0].isdigit()) else None


def names_anyone(values: Collection[str]) -> bool:
    """Whether even one value holds a person's title or a date."""
    return any(_TITLE.search(text) or _DATE.search(text) for text in map(str.casefold, values))


def is_clinical(name: str) -> bool:
    return bool(_CLINICAL.search(plain(name)))


def are_clinical(values: Collection[str]) -> bool:
    """A word that all share says nothing, as in `DOE_JANE_polyp`, unless only a grade is left, as in `type 2`."""
    words = [plain(value).split() for value in values]
    shared = set.intersection(*map(set, words)) if len(words) > 2 else set()
    own = [" ".join(word for word in each if word not in shared) for each in words]
    are_grades = len(own) < _MANY_VALUES and all(len(each) <= 4 for each in own)
    return _share(is_clinical, values if are_grades else own) >= 0.4


def are_dates(values: Collection[str]) -> bool:
    return _share(lambda value: _DATE.search(value.casefold()), values) > 0.5


def are_records(values: Collection[str]) -> bool:
    """Record numbers, addresses or file names, which no class is, however few they are."""
    return _share(lambda value: _RECORD.search(value.casefold()) or patient_in(value), values) > 0.5


def are_full_names(values: Collection[str]) -> bool:
    return not are_clinical(values) and _share(_FULL_NAME.fullmatch, values) > 0.5


def may_be_people(values: Collection[str], recordings: int) -> bool:
    """Many values with a recording or two each. A few with many are classes, whatever they are called."""
    is_sparse = recordings <= _FEW_RECORDINGS * len(values)
    # A pilot study has few of each, and its surnames cannot be told from classes.
    is_pilot = recordings <= 2 * len(values) and all(value.isalpha() and len(value) > 2 for value in values)
    least = 2 if are_full_names(values) else 3 if is_pilot else _FEW_VALUES
    return (len(values) >= _MANY_VALUES or (is_sparse and len(values) >= least)) and not are_clinical(values)


def _share(test: Callable[[str], object], values: Collection[str]) -> float:
    return sum(bool(test(value)) for value in values) / max(len(values), 1)

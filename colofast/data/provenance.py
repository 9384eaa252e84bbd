"""Whose video a synthetic dataset comes from, recorded without naming anyone.

`dataset.json` holds, under "generator", the model's name and a salted hash of each group that went into the clips.
"""

import hashlib
import secrets
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from colofast.data.dataset import FORMAT_NAME, FORMAT_VERSION
from colofast.files import read_versioned_json


def generator_record(model: str, groups: Iterable[str] | None, *, complete: bool = True) -> dict[str, Any]:
    """The "generator" entry. `groups` is None where they are unknown; `complete` is False where only some are known."""
    if groups is None:
        return {"model": model, "training_groups": None}
    salt = secrets.token_hex(16)
    hashes = sorted({_hash(group, salt) for group in groups})
    return {"model": model, "training_groups": {"salt": salt, "scrypt": hashes, "complete": complete}}


def groups_seen_by_generator(folder: str | Path, groups: Iterable[str]) -> list[str] | None:
    """Those of `groups` that the generator of the dataset in `folder` was trained or conditioned on.

    None where the dataset cannot tell: it has no record, or a partial one that holds none of them.
    """
    path = Path(folder, "dataset.json")
    fields = read_versioned_json(path, FORMAT_NAME, FORMAT_VERSION) if path.exists() else {}
    try:
        record = (fields.get("generator") or {}).get("training_groups")
        if record is None:
            return None
        hashes = set(record["scrypt"])
        seen = sorted(group for group in set(groups) if _hash(group, record["salt"]) in hashes)
        return seen if seen or record["complete"] else None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: its record of the generator cannot be read ({error})") from error


def _hash(group: str, salt: str) -> str:
    """Slow on purpose, some milliseconds: identifiers are short, and a fast hash could be tried on all of them."""
    name = unicodedata.normalize("NFC", group).casefold().encode()  # label tables ignore case too
    return hashlib.scrypt(name, salt=bytes.fromhex(salt), n=2**12, r=8, p=1, dklen=16).hex()

"""Writing that leaves a whole file or none, and JSON that says which format it is."""

import functools
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "colofast"


def check_free(path: str | Path, overwrite: bool = False) -> None:
    """Raise unless `path` is unused, an empty folder, or may be replaced."""
    path = Path(path).expanduser()
    taken = any(path.iterdir()) if path.is_dir() else path.exists()
    if taken and not overwrite:
        raise ValueError(f"{path} already exists; choose another name, or replace it with --overwrite (overwrite=True)")


@contextmanager
def staged(path: str | Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a scratch path to make a file or folder at. It becomes `path` only if the block succeeds."""
    path = Path(path).expanduser().resolve()
    check_free(path, overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
        new = Path(scratch, path.name)
        yield new
        check_free(path, overwrite)  # the name may have been taken while we wrote
        if path.is_dir() and new.is_dir():
            path.rename(Path(scratch, f"{path.name}.replaced"))
        new.replace(path)


def once_for_each_file(read: Callable[[Path], Result]) -> Callable[[Path], Result]:
    """Remembers the results for the last few files, until they change. The time of a change cannot be set by a copy."""

    @functools.lru_cache(maxsize=64)
    def remembered(path: Path, *_: int) -> Result:
        return read(path)

    def call(path: Path) -> Result:
        status = path.stat()
        return remembered(path, status.st_ino, status.st_size, status.st_ctime_ns)

    return call


def write_versioned_json(path: str | Path, format_name: str, version: int, fields: Mapping[str, Any]) -> None:
    content = {"format": format_name, "format_version": version, **fields}
    # The bytes of a file name that are not UTF-8 become JSON's own escapes.
    Path(path).write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8", "backslashreplace")


def read_versioned_json(path: str | Path, format_name: str, version: int) -> dict[str, Any]:
    """The fields of a `format_name` file whose version is at most `version`."""
    try:
        content = json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict) or content.pop("format", None) != format_name:
        raise ValueError(f"{path} is not a {format_name} file")
    found = content.pop("format_version", None)
    if found not in range(1, version + 1):
        raise ValueError(
            f"{path} has format version {found!r}, and this release reads up to {version}; upgrade colofast"
        )
    return content

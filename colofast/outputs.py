"""A job's output folder: one job holds it at a time, and it never holds that job's inputs."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from filelock import FileLock, Timeout

LOCK_FILE = ".colofast.lock"
Job = TypeVar("Job", bound=Callable[..., Any])


def check_writable(folder: Path) -> None:
    """Raises unless files can be made in `folder`, which need not exist yet."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise ValueError(f"cannot write in {folder}: {nearest} is a file, not a folder")
    if not os.access(nearest, os.W_OK):
        raise ValueError(f"cannot write in {folder}: there is no permission to write in {nearest}")


def check_apart(output: str | Path, inputs: Iterable[str | Path | None]) -> None:
    """Raises if any of `inputs` lies in `output`, where it could be taken for old output and deleted."""
    folder = Path(output).resolve()
    for path in inputs:
        if path and Path(path).resolve().is_relative_to(folder):
            raise ValueError(
                f"{path} is being read, so {output} cannot be written; name a folder that does not hold it"
            )


@contextmanager
def held(folder: Path) -> Iterator[None]:
    """Refuses at once if another job holds `folder`. The system releases the lock of a job that is killed.

    A job that writes nothing leaves nothing, not even the folder.
    """
    check_writable(folder)
    made = [path for path in (folder.absolute(), *folder.absolute().parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.absolute() / LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ValueError(f"another job is writing in {folder}; wait for it to end, or name another folder") from None
    try:
        yield
    finally:
        with suppress(OSError):  # while it is still held, or the next job's lock could be the one removed
            Path(lock.lock_file).unlink()
        lock.release()
        with suppress(OSError):
            for path in made:
                path.rmdir()


def holding_output(job: Job) -> Job:
    """For a function with a parameter `output` in second place. Of several processes, the first holds it for all."""

    @functools.wraps(job)
    def run(*arguments: Any, **options: Any) -> Any:
        output = arguments[1] if len(arguments) > 1 else options.get("output")
        if output is None or (int(os.environ.get("WORLD_SIZE", 1)) > 1 and int(os.environ.get("RANK", 0)) > 0):
            return job(*arguments, **options)
        with held(Path(output)):
            return job(*arguments, **options)

    return cast(Job, run)

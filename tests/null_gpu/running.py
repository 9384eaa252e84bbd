"""Runs a test's function or script on the null GPU, in a process of its own."""

import inspect
import json
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tests.null_gpu import blocks
from tests.null_gpu.library import environment, obstacle

CHECKOUT = Path(__file__).parents[2]


@dataclass
class Outcome:
    result: Any
    blocks: dict[str, blocks.Block]
    peak_gib: float
    output: str = field(repr=False)  # stdout and stderr


def run(job: Callable | Path, *args: Any, sm: int = 90, gib: float = 80, gpus: int = 1) -> Outcome:
    """Run `job(*args)` on the null GPU. The calling test fails if the job raises, and skips where there is none.

    Args:
        job: A function at the top level of its file, or a script, whose result is its global `result`.
        args: Its arguments, which travel as JSON, as its result does.
        sm: The architecture. Nothing is compiled below 80, so 75 is the quickest.
        gib: The memory of each card.
        gpus: The number of cards.
    """
    import pytest

    if reason := obstacle():
        pytest.skip(reason)
    file, function = (job, None) if isinstance(job, Path) else (inspect.getfile(job), job.__name__)
    with tempfile.NamedTemporaryFile("r") as report:
        request = json.dumps([str(file), function, args, report.name])
        command = [sys.executable, "-c", f"from {__name__} import serve; serve()", request]
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = subprocess.run(command, env=environment(sm, gib, gpus), cwd=CHECKOUT, **pipes)
        if process.returncode:
            pytest.fail(f"exit status {process.returncode} on the null GPU:\n{process.stdout}", pytrace=False)
        result, counts, peak_gib = json.load(report)
    return Outcome(result, {name: blocks.Block(**each) for name, each in counts.items()}, peak_gib, process.stdout)


def serve() -> None:
    """The other end of `run`."""
    file, function, args, report = json.loads(sys.argv[1])
    if function is None:
        sys.argv[1:] = map(str, args)
        result = runpy.run_path(file, run_name="__main__").get("result")
    else:
        result = runpy.run_path(file)[function](*args)
    counts = {name: asdict(block) for name, block in blocks.finished.items()}
    Path(report).write_text(json.dumps([result, counts, blocks.peak_gib()]))

"""One job holds an output folder at a time."""

import subprocess
import sys
from pathlib import Path

import pytest

import colofast
from colofast import training
from colofast.data.preparing import prepare
from colofast.outputs import held
from colofast.synthesis import generate_dataset

HOLDER = """import pathlib, sys; from colofast.outputs import held
with held(pathlib.Path(sys.argv[1])): print(flush=True); input()"""


@pytest.fixture
def holder(tmp_path):
    """Another process, which holds tmp_path/out."""
    command, pipes = (
        [sys.executable, "-c", HOLDER, tmp_path / "out"],
        dict.fromkeys(("stdin", "stdout"), subprocess.PIPE),
    )
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], **pipes) as process:
        assert process.stdout.readline()
        yield process
        process.kill()


def test_every_job_is_refused_while_another_holds_its_folder(tmp_path, holder):
    trainers = [getattr(training, f"train_{name}") for name in ("colodiff", "depthpilot", "endogen", "tokenizer")]
    for job in prepare, *trainers:
        with pytest.raises(ValueError, match="another job is writing in"):
            job(tmp_path, tmp_path / "out", overwrite=True)
    (tmp_path / "link").symlink_to(tmp_path / "out")
    with pytest.raises(ValueError, match="another job is writing in"):
        generate_dataset(colofast.load("demo"), output=tmp_path / "link", per_class=1, overwrite=True)


def test_a_kill_releases_the_folder(tmp_path, holder):
    holder.kill()
    holder.wait()
    with held(tmp_path / "out"):
        (tmp_path / "out" / "result").touch()
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["result"]


def test_a_job_that_fails_leaves_no_folder_and_no_lock(tmp_path):
    with pytest.raises(ZeroDivisionError), held(tmp_path / "runs" / "first"):
        with pytest.raises(ValueError, match="another job"), held(tmp_path / "runs" / "first"):
            pass
        raise ZeroDivisionError
    assert not list(tmp_path.iterdir())

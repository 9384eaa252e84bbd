"""The whole way from videos to a report, run from the tutorial's own text."""

import json
import re
import shlex
from pathlib import Path

import pytest

from colofast.cli import main

TUTORIAL = Path(__file__).parents[1] / "docs/tutorial.md"


def tutorial_blocks():
    """Each block of commands: the five steps, then EndoGen's and DepthPilot's."""
    blocks = re.findall(r"```sh\n(.*?)```", TUTORIAL.read_text("utf-8"), re.DOTALL)
    return [block.replace("\\\n", "").splitlines() for block in blocks]


PHANTOM, PREPARE, TRAIN, GENERATE, EVALUATE, ENDOGEN, DEPTHPILOT = tutorial_blocks()
# For the plumbing alone.
BRIEF = {"--steps": 2, "--warmup-steps": 1, "--decay-steps": 1, "--clips": 24, "--per-class": 2}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    pytest.importorskip("av")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


def run(lines, changes=()):
    """Returns the figures of the report that the last command wrote."""
    for line in lines:
        program, *words = shlex.split(line)
        words = [
            str(changes[before]) if before in changes else word
            for before, word in zip(["", *words], words, strict=False)
        ]
        assert program == "colofast" and main(words) == 0, line
    folder = Path(words[words.index("-o") + 1])
    assert (folder / "report.html").is_file()
    figures = json.loads((folder / "report.json").read_text("utf-8"))
    assert len(figures["copy_check"]["clips"]) == figures["synthetic"]["clips"]
    assert len(figures["downstream"]) == 2  # classification and segmentation, with no --trust-holdout
    assert figures["scores"][0]["value"] > 0
    return figures


def test_the_tutorial_runs_with_a_few_steps():
    run([*PHANTOM, *PREPARE, *TRAIN, *GENERATE, *EVALUATE], BRIEF)


@pytest.mark.slow
def test_the_tutorial_runs_as_written():
    figures = run([*PHANTOM, *PREPARE, *TRAIN, *GENERATE, *EVALUATE])
    assert not figures["notes"] and not figures["copy_check"]["flagged"]
    overall = [score for score in figures["scores"] if score["attribute"] is None and score["better"] == "lower"]
    assert len(overall) == 2 and all(score["at_half_size"] > score["real_halves"] for score in overall)
    classification, segmentation = (experiment["comparisons"] for experiment in figures["downstream"])
    accuracy = {row["task"]: row["real"]["mean"] for row in classification if row["metric"] == "Accuracy"}
    assert accuracy["Classification of modality"] > 0.9 and segmentation[0]["real"]["mean"] > 0.2


def test_a_generator_that_was_trained_on_every_patient_is_refused(capsys):
    with pytest.raises(AssertionError, match="colofast evaluate"):
        run([*PHANTOM, *PREPARE, f"{TRAIN[0]} --holdout 0", *GENERATE, *EVALUATE], BRIEF)
    assert "saw the held-out patients" in capsys.readouterr().err


@pytest.mark.parametrize("changes", [BRIEF, pytest.param({}, marks=pytest.mark.slow)], ids=["brief", "as written"])
@pytest.mark.parametrize("model", [ENDOGEN, DEPTHPILOT], ids=["endogen", "depthpilot"])
def test_the_whole_way_for_the_other_models(model, changes):
    run([*PHANTOM, *PREPARE, *model], changes)


@pytest.mark.parametrize("changes", [BRIEF, pytest.param({}, marks=pytest.mark.slow)], ids=["brief", "as written"])
def test_the_whole_way_on_polypgen(shared, changes):
    videos, masks = (shlex.quote(str(shared / "data" / name)) for name in ("polypgen", "polypgen_masks"))
    prepare = f"colofast prepare {videos} -o real --masks {masks} --size 32x32 --frames 4 --val 0 --test 0.25"
    run([prepare, *TRAIN, *GENERATE, *EVALUATE], changes)

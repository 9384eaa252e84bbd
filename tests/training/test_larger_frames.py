"""The recipe for 640x512 in docs/realtime.md, at a small scale: five times the width and four times the height."""

import re
from pathlib import Path

import numpy as np
import pytest

from colofast.cli import main
from colofast.data import read_frames
from colofast.training import train_colodiff

PAGE = Path(__file__).parents[2] / "docs" / "realtime.md"
SMALLER = {"paper": "tiny --vae none --frames 4", "128x128": "4x4", "640x512": "20x16", "--frames 500": "--frames 9"}


def test_the_documented_commands_run(tmp_path, monkeypatch, capsys):
    pytest.importorskip("av")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert main(f"phantom -o {tmp_path / 'VIDEOS'} --clips 6 --frames 4 --size 20x16".split()) == 0
    recipe = PAGE.read_text("utf-8").split("## A model for 640x512")[1].split("```")[1].replace("\\\n", "")
    lines = [line.split(maxsplit=1)[1] for line in recipe.splitlines() if line.startswith("colofast")]
    assert len(lines) == 3
    for line in lines:
        for large, small in SMALLER.items():
            line = line.replace(large, small)
        assert main(re.sub(r"steps \d{3,}", "steps 2", line).split()) == 0, capsys.readouterr().err
    assert "warning: this model was trained on" not in capsys.readouterr().err
    assert np.shape(list(read_frames("clip.mp4"))) == (9, 16, 20, 3)


@pytest.mark.slow
def test_starting_from_small_frames_beats_starting_afresh(tmp_path):
    data = tmp_path / "data"
    assert main(f"phantom -o {data} --clips 72 --frames 2 --size 80x64".split()) == 0
    common = {"cache": tmp_path / "cache", "progress": False, "holdout": 0.2, "learning_rate": 1e-3}
    fresh = {"preset": "demo", "vae": "none", "frames": 2}
    train_colodiff(data, tmp_path / "small", **common, **fresh, height=16, width=16, steps=300, batch_size=8)
    losses = {}
    for name, start in {"fine-tuned": {"init": tmp_path / "small"}, "afresh": fresh}.items():
        state = train_colodiff(data, tmp_path / name, **common, **start, height=64, width=80, steps=60, batch_size=2)
        losses[name] = state.log[-1]["held_out_loss"]
    print(f"\nheld-out loss after 60 steps at 80x64: {losses}")
    assert losses["fine-tuned"] < 0.8 * losses["afresh"]

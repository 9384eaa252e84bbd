import base64
import io
import json
import os
import tracemalloc
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from colofast.cli import main
from colofast.evaluation import evaluate
from colofast.evaluation.clips import stored
from tests.clips import files_in, write_frames
from tests.evaluation.subjects import FRAMES, FRESH, REAL, phantom, write_clips

HOSTILE = "<img src=x onerror=alert(1)>{{7*7}}\"'&é"
REPORT_V1 = Path(__file__).parents[1] / "fixtures/report_v1.json"


def key_paths(value, path=()):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from key_paths(inner, (*path, key))
    elif isinstance(value, list):
        for inner in value:
            yield from key_paths(inner, path)
    else:
        yield path


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed((folder / "report.html").read_text("utf-8"))
        self.pictures = [attributes for tag, attributes in self.tags if tag == "img"]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """In a folder with 24 real clips, and 8 synthetic ones of which the first is a copy."""
    monkeypatch.chdir(tmp_path)
    write_clips(tmp_path / "real", map(phantom, REAL[:24]))
    write_clips(tmp_path / "synthetic", (phantom(number)._replace(masks=None) for number in [2, *FRESH[:7]]))

    def run(options="", start="evaluate real synthetic -o report -q --frame-network none"):
        capsys.readouterr()
        return main(f"{start} {options}".split()), capsys.readouterr().err

    return run


def test_the_page_is_self_contained_and_shows_the_figures_of_the_json(run, tmp_path):
    options = (
        "--frame-network small --video-network small --downstream --trust-holdout --preset tiny --steps 2 --seeds 2"
    )
    status, said = run(f"{options} --holdout 0.3 --frames 4")
    assert status == 3 and "may copy real video: clips/0" in said and "asserted by the user" in said
    page, figures = Page(tmp_path / "report"), json.loads((tmp_path / "report/report.json").read_text())
    assert (figures["format"], figures["format_version"]) == ("colofast-evaluation", 1)
    assert "may still reveal a patient" in page.text and "Too few clips for this score" in page.text
    for score in figures["scores"]:
        assert score["name"] in page.text
        assert all(f"{score[key]:.4g}" in page.text for key in ("value", "real_halves") if score[key] is not None)
    assert len(figures["downstream"]) == 2
    assert set(key_paths(json.loads(REPORT_V1.read_text()))) <= set(key_paths(figures))  # scripts read these
    for row in (row for experiment in figures["downstream"] for row in experiment["comparisons"]):
        assert f"{row['gain']['mean']:+.3f} ± {row['gain']['std']:.3f}" in page.text
    tags = {tag for tag, _ in page.tags}
    assert {"svg", "table"} <= tags and not tags & {"script", "link", "a", "iframe"}
    for picture in page.pictures:
        data = base64.b64decode(picture["src"].removeprefix("data:image/webp;base64,"), validate=True)
        assert Image.open(io.BytesIO(data)).n_frames == 4


def test_the_page_holds_real_and_flagged_video_only_on_request(run, tmp_path):
    run()
    flagged = json.loads((tmp_path / "report/report.json").read_text())["copy_check"]["flagged"]
    assert flagged and [picture["alt"] for picture in Page(tmp_path / "report").pictures] == ["Synthetic clip"] * (
        8 - flagged
    )
    run("--show-real --overwrite")
    page = Page(tmp_path / "report")
    assert {"Real clip", "real frame"} <= {picture["alt"] for picture in page.pictures}
    assert "This page holds real video" in page.text
    run("--no-copy-check --overwrite")
    assert "may hold patients' video" in Page(tmp_path / "report").text


def test_names_and_labels_stay_text(tmp_path, capsys):
    names = [HOSTILE, "\x1b[2J", os.fsdecode(b"caf\xe9")]
    for root in ("real", HOSTILE):
        for number in range(12):
            write_frames(
                tmp_path / root / [HOSTILE, "b"][number % 2] / f"{names[number % 3]}{number}", phantom(number).frames
            )
    options = (
        "--frame-network small --steps 1 --show-real --no-clean --downstream --trust-holdout --preset tiny --holdout .4"
    )
    assert (
        main(
            ["evaluate", *(str(tmp_path / n) for n in ("real", HOSTILE)), "-o", str(tmp_path / "out"), *options.split()]
        )
        == 3
    )
    page = Page(tmp_path / "out")
    assert f"Evaluation of {HOSTILE}" in page.text and f"{HOSTILE}/{HOSTILE}0" in page.text
    assert (
        all(picture["src"].startswith("data:") for picture in page.pictures) and "\x1b" not in capsys.readouterr().err
    )
    videos = [row["video"] for row in json.loads((tmp_path / "out/report.json").read_bytes())["copy_check"]["clips"]]
    assert len(videos) == 12 and all((tmp_path / HOSTILE / video).is_dir() for video in videos)


def test_mistakes_are_one_line_and_change_nothing(run, tmp_path):
    assert run()[0] == 3
    before = files_in(tmp_path)
    for options, message in {
        "": "already exists",
        "-o real --overwrite": "holds other files",
        "-o page.html": "the output is a folder",
        "-o new --seeds 1": "seeds must be 2 or more",
        "-o new --size 99999": "must be at most 4,096",
        "-o new --frames 9": "no real clip has 9 frames; use --frames 8",
        "-o new --i3d missing.pt": "missing.pt is not a file",
        "-o new --downstream": "--trust-holdout",
        "-o new --video-network small --frames 2": "3 frames or more",
    }.items():
        status, said = run(options)
        assert status == 1 and message in said and said.count("\n") == 1, said
    assert files_in(tmp_path) == before


def test_real_clips_are_read_at_the_interval_and_short_ones_are_named(tmp_path):
    subjects = [phantom(0), phantom(1), phantom(2)._replace(frames=phantom(2).frames[:3], masks=None)]
    real = write_clips(tmp_path / "real", subjects).root
    synthetic = write_clips(tmp_path / "synthetic", [phantom(3)]).root
    found = evaluate(real, synthetic, frame_network="none", frame_interval=2, progress=False)
    assert found.synthetic.frames == FRAMES // 2 and np.array_equal(found.real[1], phantom(1).frames[::2])
    assert np.array_equal(list(found.real.masked())[1][..., 3], phantom(1).masks[::2])
    assert "not scored: clips/2" in found.notes[0] and "6 frames a second" in found.notes[1]


def test_stored_clips_take_no_memory():
    tracemalloc.start()
    with stored(np.full((16, 64, 64, 3), number, np.uint8) for number in range(100)) as store:
        assert len(store) == 100 and [store[number].max() for number in (99, 3)] == [99, 3]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10 * 16 * 64 * 64 * 3

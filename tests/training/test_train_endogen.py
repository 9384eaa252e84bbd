"""From frame folders to a tokenizer and an EndoGen that samples, on the `device` fixture."""

import shutil

import numpy as np
import pytest
import torch

import colofast
from colofast.cli import main
from colofast.data.phantom import render_phantom
from colofast.models import VQTokenizer
from colofast.models.endogen.model import CLASS_TABLE
from colofast.models.sgp import pack_frames
from colofast.pipelines import load_tokenizer
from colofast.store import load_model, save_model
from colofast.training import train_endogen, train_tokenizer
from colofast.training.endogen.train import EndoGenExamples
from colofast.training.session import Session
from tests.clips import files_in, write_frames
from tests.models.endogens import random_tokenizer, write_released_gpt, write_released_tokenizer

COLOURS = np.array([(230, 40, 40), (40, 230, 40), (40, 40, 230), (230, 230, 40)], np.uint8)
# The same frames in another order, so that only their order tells the labels apart.
CLIPS = {
    name: COLOURS[order, None, None].repeat(8, 1).repeat(8, 2)
    for name, order in {"normal": [0, 1, 2, 3], "polyp": [2, 0, 3, 1]}.items()
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for label, frames in CLIPS.items():
        write_frames(root / label / "clip", frames)
    return root


@pytest.fixture
def common(tmp_path, device):
    return {"device": str(device), "cache": str(tmp_path / "cache"), "progress": False}


@pytest.fixture
def train(tmp_path, data, common):
    save_model(tmp_path / "tokenizer", random_tokenizer())

    def run(name, data=data, **options):
        small = {"tokenizer": tmp_path / "tokenizer", "height": 8, "width": 8, "frames": 4, "batch_size": 2, "steps": 2}
        small |= {"holdout": 0, "preset": None if "init" in options else "tiny"}
        return train_endogen(data, tmp_path / name, **common | ({} if options.get("resume") else small) | options)

    return run


def assert_same_weights(first, second):
    torch.testing.assert_close(*(load_model(folder).model.state_dict() for folder in (first, second)), rtol=0, atol=0)


def test_each_label_gives_its_own_clip_with_its_frames_in_order(data, tmp_path, device):
    options = f"--size 8x8 --frames 4 --batch-size 2 --holdout 0 --cache {tmp_path / 'cache'} --device {device} --quiet"
    for line in (
        f"train tokenizer {data} --preset tiny-8 --steps 120 {options} -o {tmp_path / 'vq'}",
        f"train endogen {data} --preset tiny --tokenizer {tmp_path / 'vq'} --steps 60 --learning-rate 2e-3 {options} "
        f"-o {tmp_path / 'run'}",
    ):
        assert main(line.split()) == 0
    frames = colofast.load(tmp_path / "run", device)(list(CLIPS), temperature=0).frames
    assert np.abs(frames.astype(int) - np.stack(list(CLIPS.values()))).mean((2, 3, 4)).max() < 20


def test_a_resumed_run_equals_an_unbroken_one(train, tmp_path):
    """With dropout, SAT and label dropout on. test_processes.py kills a run."""
    options = {"device": "cpu", "sat_segment": 2, "save_every": 2}
    whole = train("whole", steps=4, **options)
    train("parts", steps=2, **options)
    assert train("parts", steps=4, resume=True, device="cpu").log == whole.log
    assert_same_weights(tmp_path / "parts", tmp_path / "whole")


def test_a_tokenizer_does_not_collapse_onto_a_few_codes(tmp_path, common):
    frames = render_phantom(0, {"finding": "polyp"}, 16, 16, 16).frames
    write_frames(tmp_path / "data" / "polyp" / "clip", frames)
    options = {"preset": "tiny-8", "height": 16, "width": 16, "batch_size": 2, "holdout": 0, "sample_every": 0}
    train_tokenizer(tmp_path / "data", tmp_path / "vq", steps=40, clean=False, **options, **common)
    tokens = load_tokenizer(tmp_path / "vq").encode(
        pack_frames(torch.from_numpy(frames)[None]).movedim(3, 1) / 127.5 - 1
    )
    assert len(tokens.unique()) >= 20  # 26, and 15 without the loss that spreads the vectors


def test_a_resumed_tokenizer_equals_an_unbroken_one(data, tmp_path, common):
    common |= {"device": "cpu"}
    options = common | {"preset": "tiny-8", "vocab_size": 16, "height": 8, "width": 16, "batch_size": 1, "holdout": 0}
    train_tokenizer(data, tmp_path / "whole", steps=4, **options)
    train_tokenizer(data, tmp_path / "parts", steps=2, **options)
    train_tokenizer(data, tmp_path / "parts", steps=4, resume=True, **common)
    assert_same_weights(tmp_path / "parts", tmp_path / "whole")


def test_a_model_outlives_more_training_of_its_tokenizer(data, train, tmp_path, common):
    options = {"preset": "tiny-8", "height": 8, "width": 8, "batch_size": 2}
    train_tokenizer(data, tmp_path / "vq", steps=1, **options, **common)
    train("run", tokenizer=tmp_path / "vq")
    assert (
        main(["convert", str(tmp_path / "run"), "--tokenizer", str(tmp_path / "vq"), "-o", str(tmp_path / "copy")]) == 0
    )
    before = load_tokenizer(tmp_path / "vq").codebook_digest()
    train_tokenizer(data, tmp_path / "vq", steps=3, resume=True, **common)
    assert load_tokenizer(tmp_path / "vq").codebook_digest() != before
    for model in "run", "copy":
        assert colofast.load(tmp_path / model).tokenizer.codebook_digest() == before
    with pytest.raises(ValueError, match="a run of another kind of model"):
        train_tokenizer(data, tmp_path / "run", resume=True, **common)


def test_tokens_are_encoded_once_and_the_tokenizer_may_move_but_not_change(train, tmp_path, monkeypatch):
    train("run")
    monkeypatch.delattr(VQTokenizer, "encode")
    train("run", resume=True, steps=3, tokenizer=shutil.copytree(tmp_path / "tokenizer", tmp_path / "moved"))
    before = files_in(tmp_path / "run")
    save_model(tmp_path / "moved", random_tokenizer(), overwrite=True)
    with pytest.raises(ValueError, match="does not fit the model"):
        train("run", resume=True, steps=4)
    assert files_in(tmp_path / "run") == before


@pytest.mark.parametrize("sgp", [True, False])
def test_examples_are_the_tokens_of_whole_windows(train, tmp_path, monkeypatch, sgp):
    frames = np.random.default_rng(0).integers(40, 256, (20, 8, 8, 3), np.uint8)  # two windows of 9, and 2 left
    write_frames(tmp_path / "long" / "polyp" / "clip", frames)
    seen, draw = {}, EndoGenExamples.draw
    monkeypatch.setattr(EndoGenExamples, "draw", lambda self, at, rng: seen.setdefault(at, draw(self, at, rng)))
    train("other", tmp_path / "long", frames=9, sgp=not sgp, device="cpu")  # the cache must not serve these tokens
    seen.clear()
    train("run", tmp_path / "long", frames=9, sgp=sgp, device="cpu")
    pipe = colofast.load(tmp_path / "run", "cpu")
    assert pipe.model.config.sgp is sgp
    expected = pipe.encode(frames[:18].reshape(2, 9, 8, 8, 3)).tolist()
    assert [seen[position]["tokens"].tolist() for position in sorted(seen)] == expected


def test_init_takes_a_llamagen_file_less_its_class_table(train, tmp_path):
    released = write_released_gpt(tmp_path / "c2i.pt", classes=10).state_dict()
    write_released_tokenizer(tmp_path / "vq.pt")
    for label in "01":
        write_frames(tmp_path / "numbered" / label / "clip", CLIPS["polyp"])
    options = {"init": tmp_path / "c2i.pt", "tokenizer": tmp_path / "vq.pt", "height": 16, "width": 16}
    train("run", tmp_path / "numbered", **options, learning_rate=0, sat_rule="released", p_max=0.5)
    model = load_model(tmp_path / "run").model
    assert (model.config.sat_rule, model.config.p_max, model.config.grid_size) == ("released", 0.5, 2)
    weights = model.state_dict()
    assert torch.cdist(weights.pop(CLASS_TABLE), released.pop(CLASS_TABLE)).min() > 0.1
    torch.testing.assert_close(weights, released)


def test_init_from_a_run_keeps_its_classes_tokenizer_and_size(train, tmp_path):
    train("first", sat=False)
    train("second", init=tmp_path / "first", tokenizer=None, height=None, width=None, frames=None, learning_rate=0)
    assert load_model(tmp_path / "second").model.config == load_model(tmp_path / "first").model.config
    assert_same_weights(tmp_path / "first", tmp_path / "second")


def test_mistakes_are_refused_before_any_clip_is_encoded(train, data, tmp_path, monkeypatch):
    monkeypatch.delattr(Session, "encode")
    write_released_gpt(tmp_path / "c2i.pt")
    for options, message in [
        ({"frames": 3}, "3 frames do not fill a square grid"),
        ({"width": 12}, "square"),
        ({"height": 6, "width": 6}, "multiples of 4"),
        ({"p_max": 2}, "p_max must be at most 1"),
        ({"preset": "small"}, "unknown preset 'small'; choose from tiny, B, L, XL"),
        ({"init": tmp_path / "c2i.pt"}, "does not fit the model"),
        ({"init": tmp_path / "tokenizer"}, "this needs EndoGen"),
        ({"tokenizer": tmp_path / "missing"}, "cannot load the tokenizer"),
    ]:
        with pytest.raises(ValueError, match=message):
            train("run", **options)
    with pytest.raises(ValueError, match="holds the tokenizer"):
        train("tokenizer", overwrite=True)
    for options, message in [({"frames": 2}, "try 1 or 4"), ({"height": 24, "width": 24}, "multiples of 16")]:
        with pytest.raises(ValueError, match=message):
            train_tokenizer(data, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()

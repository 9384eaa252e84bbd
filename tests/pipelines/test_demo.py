"""The model that ships."""

import itertools

import numpy as np
import pytest
import torch

import colofast
from colofast.cli import main
from colofast.data import read_frames
from colofast.data.phantom import PHANTOM_ATTRIBUTES, render_phantom
from colofast.data.phantom.storing import phantom_labels
from colofast.evaluation.classifier import train_classifier
from colofast.store.sources import model_folder

UNSEEN = 10**9  # phantom seeds from here on were not in the demo's training


@pytest.fixture(scope="module")
def demo():
    return colofast.load("demo", "cpu")


def generate(demo, labels, seeds, **options):
    return demo(labels, generator=[torch.Generator().manual_seed(seed) for seed in seeds], **options).frames


def lumen(clips):
    """The centre of the darkest 3% of each frame, in pixels: (clips, frames, 2)."""
    grey = clips.mean(-1)
    dark = grey <= np.quantile(grey, 0.03, axis=(-2, -1), keepdims=True)
    return np.stack([(dark * axis).sum((-2, -1)) / dark.sum((-2, -1)) for axis in np.indices(grey.shape[-2:])], -1)


def test_it_fits_in_ten_megabytes_and_knows_the_phantoms_attributes(demo):
    assert sum(path.stat().st_size for path in model_folder("demo").iterdir()) <= 10_000_000
    known = demo.model.config.attributes
    assert {name: set(values) for name, values in known.items()} == {
        name: set(values) for name, values in PHANTOM_ATTRIBUTES.items()
    }
    assert demo.model.config.context_share > 0


def test_the_bare_command_gives_a_moving_lumen(tmp_path):
    pytest.importorskip("av")
    assert main(["generate", "--seed", "0", "-o", str(tmp_path / "clip.mp4")]) == 0
    clip = np.stack(list(read_frames(tmp_path / "clip.mp4"))).astype(float)
    assert clip.shape == (16, 64, 64, 3)
    assert np.quantile(clip.mean(-1), 0.01) < 0.3 * np.median(clip.mean(-1))
    next_frame, whole_clip = np.abs(np.diff(clip, axis=0)).mean(), np.abs(clip[-1] - clip[0]).mean()
    assert 1 < next_frame < whole_clip / 2
    assert np.abs(np.diff(lumen(clip), axis=0)).max() < 3


def test_it_saves_under_the_home_folder_and_mistakes_are_named(demo, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    demo.save_pretrained("~/mine")
    assert colofast.load("~/mine").model.config == demo.model.config
    for name, message in (tmp_path, "has no config.json"), (tmp_path / "mine/model.safetensors", "name the folder"):
        with pytest.raises(ValueError, match=message):
            colofast.load(name)
    with pytest.raises(ValueError, match=r"must be a torch\.Generator"):
        demo(generator=1)


def test_each_attribute_changes_its_own_part_of_the_picture(demo):
    plain = {"finding": "normal", "modality": "wli", "preparation": "good"}
    changes = [{}, {"modality": "nbi"}, {"finding": "colitis"}, {"preparation": "poor"}]
    clips = generate(demo, [plain | change for change in changes], [0] * 4)
    red, green, blue = clips.mean((1, 2, 3)).T
    assert red[0] / green[0] > 1.3 > 1.05 > red[1] / green[1]
    assert red[2] / green[2] > 1.2 * red[0] / green[0]
    assert blue[3] / green[3] < 0.9 * blue[0] / green[0]
    assert np.linalg.norm(lumen(clips[1:]) - lumen(clips[:1]), axis=-1).mean() < 3


@pytest.mark.slow
def test_a_classifier_of_phantom_clips_agrees_with_the_labels_asked_for(demo):
    labels = [phantom_labels(number) for number in range(360 + 54)]
    phantoms = [render_phantom(UNSEEN + number, own).frames for number, own in enumerate(labels)]
    classifier = train_classifier(phantoms[:360], labels[:360], steps=400)

    def agreement(clips, asked):
        pairs = list(zip(classifier.predict(clips), asked, strict=True))
        return {name: np.array([found[name] == own[name] for found, own in pairs]) for name in PHANTOM_ATTRIBUTES}

    def show(title, agreed):
        print(title, ", ".join(f"{name} {right.mean():.1%}" for name, right in agreed.items()))

    show("Unseen phantom clips:", agreement(phantoms[360:], labels[360:]))
    # Every combination from each seed, so that any two neighbours differ in one attribute with all else held.
    seeds, asked = zip(*itertools.product(range(1000, 1008), labels[:18]), strict=True)
    agreed = agreement(generate(demo, list(asked), seeds), asked)
    show(f"{len(asked)} generated clips:", agreed)
    for name, values in PHANTOM_ATTRIBUTES.items():
        show(f"  {name}:", {value: agreed[name][[own[name] == value for own in asked]] for value in values})
    assert agreed["modality"].mean() >= 0.99  # the docs give 100%
    assert agreed["finding"].mean() >= 0.9  # 94%
    assert agreed["finding"][[own["finding"] == "polyp" for own in asked]].mean() >= 0.8  # 88%
    assert agreed["preparation"].mean() >= 0.72  # 77%

"""A fourth model, whole, in one file. It learns a coarse picture of each class, and films that with some grain."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import colofast
from colofast import specs
from colofast.cli import main
from colofast.data import open_dataset, read_frames
from colofast.data.writing import save_clips
from colofast.models import Model
from colofast.options.declaring import option
from colofast.options.generating import Sampling
from colofast.outputs import holding_output
from colofast.pipelines import Clips, Pipeline
from colofast.pipelines.base import clip_labels, count_clips
from colofast.specs.config import LabelledConfig
from colofast.training import Session
from colofast.training.examples.windows import Windows, training_indices


@dataclass(frozen=True, kw_only=True)
class PaletteConfig(LabelledConfig):
    cells: int = option(2, "Colours along each side of the picture.", least=1)  # with a help text, it is an option
    frames: int = 4
    height: int = 32
    width: int = 32


@dataclass(frozen=True, kw_only=True)
class PaletteSampling(Sampling):
    grain: float = option(2.0, "Noise, in 8-bit levels.", least=0)


class Palette(Model):
    def __init__(self, config):
        super().__init__()
        self.config = config
        (null,) = config.null_labels  # it takes one attribute
        self.pictures = torch.nn.Parameter(torch.zeros(null + 1, 3, config.cells, config.cells))

    def forward(self, labels, size):
        """(clips, 1) indices -> (clips, 1, height, width, 3), from 0 to 1."""
        return F.interpolate(self.pictures[labels[:, 0]], size).sigmoid().permute(0, 2, 3, 1)[:, None]


class PalettePipeline(Pipeline):
    def __init__(self, model, fps):
        self.model, self.fps = model, fps

    @classmethod
    def from_saved(cls, saved):
        return cls(saved.model, saved.fps)

    @torch.no_grad()
    def __call__(self, label=None, *, generator, grain=PaletteSampling.grain, num_clips=None, progress=True, **shape):
        config = self.model.config
        size = shape.get("height") or config.height, shape.get("width") or config.width
        labels = clip_labels(label, count_clips(num_clips, label, generator), config.attributes)
        pictures = self.model(torch.tensor(labels, device=self.device), size)
        frames = shape.get("num_frames") or config.frames
        noise = torch.stack([torch.randn(frames, *size, 3, generator=own) for own in generator])
        video = (255 * pictures.cpu() + grain * noise).round().clamp(0, 255)
        return Clips(video.byte().numpy(), pictures, self.fps)


class PaletteExamples(Windows):
    def __init__(self, clips, config):
        super().__init__(clips, config.frames)
        self.attributes = config.attributes

    def draw(self, position, rng):
        clip, frames = self.window(position, rng)
        return {"frames": frames, "labels": training_indices(clip.labels, self.attributes)}


def palette_loss(model, batch):
    frames = batch["frames"] / 255
    return (model(batch["labels"], frames.shape[2:4]) - frames).square().mean()


@holding_output
def train_palette(data, output, **options):
    session = Session(SPEC, data, output, **options)
    recipe, start = session.recipe, session.start()
    config = session.first_config(start, **recipe.model_options)
    shape = {name: getattr(recipe, name) or getattr(config, name) for name in ("height", "width", "frames")}
    clips = session.encode(np.asarray, "pixels", **shape)
    config = replace(config, attributes=clips.attributes, **shape)
    session.settle(config)
    model = start.model if start else Palette(config)
    return session.fit(model, palette_loss, lambda clips: PaletteExamples(clips, config))


SPEC = specs.ModelSpec(
    name="Palette",
    command="palette",
    summary="Learn the colours of each class.",
    config=PaletteConfig,
    model=Palette,
    train=train_palette,
    pipeline=PalettePipeline,
    sampling=PaletteSampling,
)


@pytest.fixture(autouse=True)
def _registered():
    specs.register(SPEC)
    yield
    del specs.SPECS[SPEC.name]


def run(command):
    assert main(command.split()) == 0


def test_its_options_are_in_the_help(capsys):
    run("train palette --help")
    assert "--cells" in capsys.readouterr().out
    run("generate --help")
    assert "--grain" in capsys.readouterr().out


def test_it_trains_resumes_converts_loads_and_generates(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    colours = {"red": (200, 60, 60), "green": (60, 200, 60)}
    for name, colour in colours.items():
        for number in range(2):
            video = colour + np.random.default_rng(number).integers(-20, 21, (4, 32, 32, 3))
            save_clips(video.astype(np.uint8), tmp_path / f"videos/{name}/{name}{number}.mp4", fps=8)
    (tmp_path / "palette.toml").write_text("cells = 4\nlearning-rate = 0.1\nholdout = 0\nclean = false")

    run("train palette videos --config palette.toml --steps 40 -o whole")
    run("train palette videos --config palette.toml --steps 20 -o resumed")
    run("train palette videos --resume --steps 40 -o resumed")
    run("convert resumed -o shared")
    pipe = colofast.load("shared")
    assert pipe.model.config.cells == 4
    assert torch.equal(pipe.model.pictures, colofast.load("whole").model.pictures)

    run("generate --model shared --label red --grain 0 --frames 2 -o clip")
    clip = np.stack(list(read_frames(tmp_path / "clip")))
    assert clip.shape == (2, 32, 32, 3) and np.array_equal(clip[0], clip[1])
    assert np.abs(clip.mean((0, 1, 2)) - colours["red"]).max() < 20

    run("generate --model shared --per-class 2 -o synthetic")
    dataset = open_dataset("synthetic")
    assert sorted(clip.labels["label"] for clip in dataset.clips) == ["green", "green", "red", "red"]
    for clip in dataset.clips:
        assert np.abs(next(read_frames(dataset.path(clip))).mean((0, 1)) - colours[clip.labels["label"]]).max() < 20

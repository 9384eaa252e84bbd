import numpy as np
import pytest
from PIL import Image

from colofast.cli import main
from colofast.data import read_frames
from colofast.data.writing import contact_sheet, save_streams
from colofast.pipelines.colodiff.stream import Stream
from tests.pipelines.streams import pixel_pipe, seeded, start, take


@pytest.fixture
def generate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pipe = pixel_pipe()
    pipe.save_pretrained("model")

    def run(options):
        command = f"generate -m model --label polyp --steps 1 --seed 3 --device cpu {options}"
        return main(command.split()), capsys.readouterr().err

    run.expected = lambda seed, count: take(start(pipe, generator=seeded(seed), num_inference_steps=1), count)
    return run


def test_more_frames_than_the_model_was_trained_on_are_streamed_without_a_warning(generate):
    assert generate("--frames 7 --clips 2 -o clip") == (0, "Wrote clip-1, clip-2 (seed 3)\n")
    expected = np.stack([generate.expected(seed, 7) for seed in (3, 4)])
    np.testing.assert_array_equal([list(read_frames(name)) for name in ("clip-1", "clip-2")], expected)
    assert generate("--frames 7 --clips 2 -o sheet.png")[0] == 0
    np.testing.assert_array_equal(Image.open("sheet.png"), contact_sheet(expected))


def test_five_hundred_frames(generate):
    pytest.importorskip("av")
    assert generate("--frames 500 -o clip.mp4")[0] == 0
    assert sum(1 for _ in read_frames("clip.mp4")) == 500


def test_a_stream_that_fails_leaves_no_file(generate, monkeypatch, tmp_path):
    pytest.importorskip("av")
    frames = iter(generate.expected(0, 9))

    def fail_at_the_tenth(_):
        if (frame := next(frames, None)) is None:
            raise OSError("the disk is full")
        return frame

    monkeypatch.setattr(Stream, "__next__", fail_at_the_tenth)
    assert generate("--frames 20 -o clip.mp4") == (1, "error: the disk is full\n")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_fp8_is_recorded_in_the_file(generate):
    status, errors = generate("--fp8 -o sheet.png")
    assert (status, "a CPU only imitates fp8" in errors) == (0, True)
    assert Image.open("sheet.png").info["Comment"].endswith("fp8=True")


@pytest.mark.parametrize("name", ["clip.mp4", "clip.gif", "frames"])
def test_each_frame_is_written_before_the_next_is_asked_for(tmp_path, name):
    pytest.importorskip("av")
    sizes, rng = [], np.random.default_rng(0)

    def frames():
        for _ in range(80):
            sizes.append(sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()))
            yield rng.integers(0, 6, (96, 96, 3), np.uint8) * 50

    save_streams([frames()], tmp_path / name)
    assert sizes[-1] > 100_000

"""Fine-tuning ColoDiff and generating from it run on the C++ kernels, with no option given."""

import numpy as np
import pytest

from colofast.cli import main
from colofast.data import read_frames
from tests.clips import write_tiny_vae

pytest.importorskip("colofast._C")
pytest.importorskip("av")


def fine_tune_and_generate(data, model, sizes, folder, kernel_calls):
    def run(line):
        kernel_calls.clear()
        assert main(line.split()) == 0
        return set(kernel_calls)

    options = f"--steps 2 --batch-size 1 --cache {folder / 'cache'}"
    run(f"train colodiff {data} -o {folder / 'start'} {model} --size {sizes[0]} {options}")
    training = run(f"train colodiff {data} -o {folder / 'run'} --init {folder / 'start'} --size {sizes[1]} {options}")
    generating = run(f"generate --model {folder / 'run'} -o {folder / 'clip.mp4'}")
    assert generating >= {"conv_forward", "attention_forward", "modulated_norm_forward"}
    assert training >= generating | {"attention_backward", "modulated_norm_backward"}
    return np.array(list(read_frames(folder / "clip.mp4")))


def test_on_the_phantom(tmp_path, kernel_calls):
    assert main(f"phantom -o {tmp_path / 'data'} --clips 2 --frames 2 --size 80x64".split()) == 0
    model = f"--preset tiny --frames 2 --vae {write_tiny_vae(tmp_path / 'vae')}"
    frames = fine_tune_and_generate(tmp_path / "data", model, ("16x16", "80x64"), tmp_path, kernel_calls)
    assert frames.shape == (2, 64, 80, 3)


@pytest.mark.slow
def test_on_polypgen_at_640x512(shared, tmp_path, kernel_calls):
    """On one clip of each class: a CPU takes about a minute to encode each."""
    data, sizes = tmp_path / "data", ("64x64", "640x512")
    for name in "polyp/seq02a.mp4", "no_polyp/seq01a.mp4":
        (data / name).parent.mkdir(parents=True)
        (data / name).symlink_to(shared / "data" / "polypgen" / name)
    frames = fine_tune_and_generate(data, "--preset small --frames 2", sizes, tmp_path, kernel_calls)
    assert frames.shape == (2, 512, 640, 3)
    assert frames.std() > 1

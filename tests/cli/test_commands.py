import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import colofast
from colofast.cli import main
from colofast.cli.options import parse_size
from colofast.data import SYNTHETIC_NOTICE, frame_rate, read_frames, save_clips
from colofast.models import ColoDiff, ColoDiffConfig, FrameCodec
from colofast.ops import native
from colofast.specs.config import DEFAULT_VAE
from colofast.store import load_model, save_model
from tests.clips import files_in, flat_clip, write_class_folders, write_tiny_vae

ROOT = Path(__file__).parents[2]
ATTRIBUTES = {"finding": ("normal", "polyp", "size=large"), "modality": ("normal", "nbi")}
TRAIN = "train colodiff data --preset tiny --vae vae --size 16x8 --frames 4 --steps 2 --batch-size 2"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_class_folders(folder / "data")
    vae = write_tiny_vae(folder / "vae")
    model = ColoDiff(ColoDiffConfig.preset("tiny", depth=2, frames=4, latent_size=(4, 8), attributes=ATTRIBUTES))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    save_model(folder / "model", model, fps=5, vae=str(vae))
    return folder


@pytest.fixture
def colofast_cli(inputs, tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder with links to data, vae and model. Returns the status and stderr."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for path in inputs.iterdir():
        Path(path.name).symlink_to(path)

    def run(line):
        capsys.readouterr()
        return main(line.split(" ")), capsys.readouterr().err

    return run


@pytest.fixture
def refused(colofast_cli):
    """Checks that a command line fails with one line, and changes no file."""

    def check(line, message):
        before = files_in(Path()), sorted(Path().iterdir())
        status, errors = colofast_cli(line)
        assert status == 1
        assert re.fullmatch(f"error: .*{message}.*\n", errors), errors
        assert (files_in(Path()), sorted(Path().iterdir())) == before

    return check


def test_help_does_not_import_torch():
    commands = ["", "train", "train colodiff", "generate", "convert", "info"]
    script = f"""
import sys
from colofast.cli import main
assert [main([*command.split(), "--help"]) for command in {commands}] == [0] * {len(commands)}
assert not {{"torch", "numpy"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, capture_output=True)
    module = subprocess.run([sys.executable, "-m", "colofast", "nonsense"], cwd=ROOT, capture_output=True, text=True)
    assert (module.returncode, "No such command" in module.stderr) == (2, True)


def test_train_resume_and_generate(colofast_cli, tmp_path):
    status, errors = colofast_cli(f"{TRAIN} --no-timestream -o run")
    assert status == 0, errors
    assert "label: normal (2), polyp (2)" in errors
    assert "Training 2/2 loss" in errors
    assert len(list((tmp_path / "cache" / "colofast" / "latents").iterdir())) == 4
    status, errors = colofast_cli("train colodiff data -o run --resume --steps 3 --quiet")
    assert (status, "Saved run at step 3" in errors, "Training" in errors) == (0, True, False)
    assert colofast.load("run").model.config.timestream is False
    assert colofast_cli("generate --model run --label polyp --steps 2 -o frames")[0] == 0
    assert np.shape(list(read_frames("frames"))) == (4, 8, 16, 3)


def test_documented_commands_with_the_real_vae(colofast_cli):
    pytest.importorskip("av")
    try:
        FrameCodec.load(DEFAULT_VAE)
    except ValueError as error:
        pytest.skip(str(error))
    save_clips(flat_clip(16), "VIDEOS/polyp/a.mp4")
    for line in (
        "train colodiff VIDEOS --preset tiny --size 64x64 --steps 20 --batch-size 2 -o RUN",
        "generate --model RUN --label polyp --size 64x64 --frames 16 --steps 10 --seed 1 -o clip.mp4",
    ):
        status, errors = colofast_cli(line)
        assert (status, "warning" in errors) == (0, False), errors
    assert np.shape(list(read_frames("clip.mp4"))) == (16, 64, 64, 3)


def test_generate_writes_what_the_pipeline_gives_for_those_labels_and_seed(colofast_cli):
    options = "--label finding=normal --label nbi --steps 3 --guidance 2 --sampler ancestral --seed 7 --clips 2"
    assert colofast_cli(f"generate -m model {options} -o clip") == (0, "Wrote clip-1, clip-2 (seed 7)\n")
    expected = colofast.load("model")(
        label={"finding": "normal", "modality": "nbi"},
        num_inference_steps=3,
        guidance_scale=2,
        sampler="ancestral",
        generator=[torch.Generator().manual_seed(seed) for seed in (7, 8)],
    )
    np.testing.assert_array_equal([list(read_frames(name)) for name in ("clip-1", "clip-2")], expected.frames)
    with Image.open("clip-1/frame_0000.png") as image:
        assert image.info["Comment"].startswith(f"{SYNTHETIC_NOTICE} finding=normal modality=nbi seed=7")


def test_a_file_names_the_default_sampler(colofast_cli):
    colofast_cli("generate -m model --steps 2 -o clip.gif")
    assert b"sampler=dpm++" in Path("clip.gif").read_bytes()


def test_seed_that_was_shown_repeats_the_clip(colofast_cli):
    command = "generate -m model --label size=large --steps 2"
    seed = re.search(r"seed (\d+)", colofast_cli(f"{command} -o first.gif")[1])[1]
    colofast_cli(f"{command} --seed {seed} -o second.gif")
    assert Path("first.gif").read_bytes() == Path("second.gif").read_bytes()


def test_mp4_plays_at_the_trained_rate_and_another_size_warns(colofast_cli):
    pytest.importorskip("av")
    status, errors = colofast_cli("generate -m model --size 12x8 --frames 3 --steps 2 -o out/clip.mp4")
    assert (status, errors.startswith("warning: this model was trained on 4 frames of 16x8")) == (0, True)
    assert (np.shape(list(read_frames("out/clip.mp4"))), frame_rate("out/clip.mp4")) == ((3, 8, 12, 3), 5)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("generate -m model --label ulcer -o a.gif", "unknown label 'ulcer'.*normal, polyp"),
        ("generate -m model --label normal -o a.gif", "ambiguous"),
        ("generate -m model --label polyp --label finding=normal -o a.gif", "cannot be both"),
        ("generate -m model --size 18x8 -o a.gif", "try 16x8 or 20x8"),
        ("generate -m model --size big -o a.gif", "WIDTHxHEIGHT"),
        ("generate -m model --frames 1000001 -o a.gif", "from 1 to 1000000"),
        ("generate -m model --frames 257 -o a.png", "a contact sheet holds up to 256 frames"),
        ("generate -m model --device cuda:99 -o a.gif", "no device 'cuda:99'"),
        ("generate -m missing -o a.gif", "no model folder missing"),
        ("generate -m \x1b[2Jmissing -o a.gif", r"\\x1b\[2Jmissing"),
        # The output is checked before the model is looked at.
        ("generate -m missing -o a.avi", r"name an \.mp4"),
        ("generate -m missing --fps 0 -o a.gif", "fps must be"),
        ("generate -m missing -o data --overwrite", "holds other files"),
        ("generate -m missing -o model/config.json/a.gif", "is a file"),
        ("convert missing.pt -o model", "already exists"),
        ("train colodiff missing -o model", "not empty"),
        ("train colodiff missing -o run", "missing does not exist"),
        ("train colodiff vae -o run", "holds no clips"),
        (f"{TRAIN} --size 18x8 -o run", "try 16x8 or 20x8"),
        (f"{TRAIN} --preset huge -o run", "unknown preset 'huge'.*tiny"),
        (f"{TRAIN} --init model -o run", "leave out --preset"),
        (f"{TRAIN} --vae data -o run", "cannot load the VAE"),
        (f"{TRAIN} --frames 6 --quiet -o run", "the longest gives 5"),
        (f"{TRAIN} --batch-size 0 -o run", "batch_size must be 1 or more"),
        (f"{TRAIN} --resume --overwrite -o run", "give one of the two"),
        ("convert missing.pt -o out", "missing.pt is not a file"),
        ("convert model --class-names a,b -o out", "one name for each class"),
    ],
)
def test_mistakes_are_one_line_and_leave_nothing(refused, line, message):
    refused(line, message)


def test_output_is_replaced_only_when_asked(colofast_cli, refused):
    Path("a.gif").write_text("mine")
    refused("generate -m model -o a.gif", "--overwrite")
    assert colofast_cli("generate -m model --steps 1 -o a.gif --overwrite")[0] == 0
    assert Path("a.gif").read_bytes().startswith(b"GIF")


def test_unreadable_video(refused):
    pytest.importorskip("av")
    Path("videos/polyp").mkdir(parents=True)
    Path("videos/polyp/bad.mp4").write_bytes(b"<html>Not found</html>")
    refused("train colodiff videos -o run", "cannot read the video videos/polyp/bad.mp4")


def test_damaged_checkpoints(colofast_cli, refused):
    Path("latte.pt").write_bytes(b"PK\x03\x04 cut short")
    refused("convert latte.pt -o out", "latte.pt is damaged")
    refused("train colodiff data --init latte.pt -o run", "latte.pt is damaged")
    colofast_cli("convert model -o copy")
    os.truncate("copy/model.safetensors", 1000)
    refused("generate -m copy -o a.gif", "model.safetensors is damaged")


def test_vae_that_cannot_be_downloaded(inputs, tmp_path):
    """In a new process, so that what the libraries print is seen too."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "colofast", "train", "colodiff", inputs / "data", "-o", tmp_path / "run"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert re.fullmatch("error: cannot load the VAE stabilityai/sd-vae-ft-mse.*\n", result.stderr), result.stderr
    assert not (tmp_path / "run").exists()


def test_running_out_of_memory_is_one_line_and_a_bug_is_not(refused, monkeypatch):
    monkeypatch.setattr("colofast.pipelines.load", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    refused("generate -m model -o a.gif", "out of memory")
    monkeypatch.setattr("colofast.pipelines.load", lambda *_, **__: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError):
        main(["generate", "-m", "model", "-o", "a.gif"])


def test_convert_latte_with_class_names(colofast_cli, shared):
    path = shared / "conformance" / "latte.pt"
    assert colofast_cli(f"convert {path} --num-heads 2 --class-names a,b,c --vae vae -o latte")[0] == 0
    pipe = colofast.load("latte", device="cpu")
    assert pipe.model.config.attributes == {"label": ("a", "b", "c")}
    torch.testing.assert_close(pipe.model.state_dict(), ColoDiff.from_checkpoint(path, 2).state_dict(), rtol=0, atol=0)


def test_convert_copies_the_model_alone_out_of_a_run(colofast_cli):
    colofast_cli(f"{TRAIN} -o run")
    assert colofast_cli("convert run --precision fp16 --fps 25 --class-names clear,lesion -o shipped")[0] == 0
    assert sorted(path.name for path in Path("shipped").iterdir()) == ["config.json", "model.safetensors", "parts"]
    shipped, trained = load_model("shipped"), load_model("run")
    assert (shipped.fps, shipped.parts["vae"]) == (25, str(Path("shipped/parts/vae").resolve()))
    assert shipped.model.config.attributes == {"label": ("clear", "lesion")}
    assert torch.equal(shipped.model.head.weight, trained.model.head.weight.half().float())


def test_info_says_what_is_missing_and_what_never_ran(capsys, monkeypatch):
    monkeypatch.setattr(native, "MISSING", "no compiler")
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    for row in (f"colofast +{colofast.__version__}", "torch +ready", "native +unavailable: no compiler"):
        assert re.search(row, text)
    assert re.findall(r"(\S+) .*never run on a GPU", text) == ["triton", "flash-attn", "xformers"]


@pytest.mark.parametrize(("text", "size"), [("640x512", (512, 640)), ("640 × 512", (512, 640)), ("64", (64, 64))])
def test_size_is_width_first(text, size):
    assert parse_size(text) == size

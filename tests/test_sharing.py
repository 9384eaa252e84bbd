"""Plants marked identifiers in all that goes in, and searches every byte that is meant for sharing."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from colofast import load
from colofast.cli import main
from colofast.data import open_dataset, read_frames
from colofast.pipelines import ColoDiffPipeline
from colofast.synthesis import generate_dataset
from tests.clips import files_in, write_tiny_vae
from tests.evaluation.subjects import phantom, write_clips
from tests.recordings import write_video

TRAIN = "--size 16x16 --frames 4 --steps 1 --batch-size 2 -q"
EVALUATE = "--frame-network none --downstream --preset tiny --steps 1 --seeds 2 -q"
FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(autouse=True)
def _in_a_marked_folder(tmp_path, monkeypatch):
    pytest.importorskip("av")
    (tmp_path / "zqxj-home").mkdir()
    monkeypatch.chdir(tmp_path / "zqxj-home")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def run(line, status=0):
    assert main(line.split()) == status


def hospital(patients=10):
    rows = ["video,MRN,Patient Name,DOB,finding"]
    for number in range(2 * patients):
        name, own = f"zqxj{number}_DOE.mp4", number // 2
        write_video(Path("zqxj-videos", name), phantom(number).frames)
        rows.append(f"{name},9988776{own},Zqxj {'abcdefghij'[own]},1961-04-1{own},{['polyp', 'normal'][number % 2]}")
    Path("zqxj-table.csv").write_text("\n".join(rows))


def assert_unmarked(*folders):
    for folder in folders:
        for name, content in files_in(Path(folder)).items():
            text = name.lower().encode() + content.lower()
            assert not [mark for mark in (b"zqxj", b"9988776", b"1961-04", b"pytest-") if mark in text], name


def marked_vae():
    folder = write_tiny_vae(Path("zqxj-vae").absolute())
    config, weights = folder / "config.json", next(folder.glob("*.safetensors"))
    config.write_text(json.dumps(json.loads(config.read_text()) | {"_name_or_path": "zqxj"}))
    save_file({name: x.clone() for name, x in load_file(weights).items()}, weights, {"format": "pt", "by": "zqxj"})
    (folder / "notes.txt").write_text("zqxj")
    return folder


@pytest.mark.parametrize("prepared", [True, False])
def test_nothing_that_is_shared_names_a_patient_or_a_place(prepared):
    hospital()
    data, options = "zqxj-videos", "--labels zqxj-table.csv --holdout 0.3 --frame-interval 2"
    if prepared:
        run(f"prepare {data} -o zqxj-prepared --labels zqxj-table.csv --size 32x32 --frames 4 -q")
        data, options = "zqxj-prepared", "--holdout 0.1"
    run(f"train colodiff {data} -o zqxj-run --preset tiny --vae {marked_vae()} {options} {TRAIN}")
    run("convert zqxj-run -o model")
    run(f"generate -m zqxj-run --per-class 2 --source {data} --steps 1 -o zqxj-synthetic -q")
    run("generate -m zqxj-run --steps 1 -o clips/a.mp4 -q")
    run(f"evaluate {data} zqxj-synthetic -o report {EVALUATE}")  # with no option repeated
    assert_unmarked("model", "zqxj-synthetic", "clips", "report")
    figures = json.loads(Path("report/report.json").read_text())
    assert figures["downstream"][0]["test_groups"] == (2 if prepared else 3)
    assert figures["protocol"]["frame_interval"] == (1 if prepared else 2)
    assert open_dataset("zqxj-synthetic").description["generator"]["copy_check"] == {"replaced": 0, "left_out": 0}

    shutil.rmtree("zqxj-vae")
    assert list(load(Path(shutil.move("model", "elsewhere"))).model.config.attributes) == ["finding"]


def test_the_record_does_not_depend_on_any_name():
    """So no guess at one can be confirmed by it."""
    for prefix in "anna", "bodo":
        write_clips(Path(prefix), map(phantom, range(3)), prefix=prefix)
        run(f"train colodiff {prefix} -o run --overwrite --preset tiny --vae none {TRAIN}")
        run(f"generate -m run --per-class 1 --source {prefix} --seed 0 --steps 1 -o {prefix}-out -q")
    assert files_in(Path("anna-out")) == files_in(Path("bodo-out"))
    own = [hashlib.sha256(content).hexdigest()[:16] for content in files_in(Path("anna")).values()]
    assert not [digest for digest in own if digest in Path("anna-out/dataset.json").read_text()]


@pytest.mark.parametrize("kind", ["endogen", "depthpilot"])
def test_a_converted_model_brings_its_frozen_parts(kind):
    run("phantom -o zqxj-data --clips 2 --frames 4 --size 16x16")
    if kind == "endogen":
        run(f"train tokenizer zqxj-data -o zqxj-part --vocab-size 32 {TRAIN}")
        options = "--preset tiny --tokenizer zqxj-part"
    else:
        run(f"train depthpilot zqxj-data -o zqxj-part --preset tiny --vae {marked_vae()} --image-encoder none {TRAIN}")
        options = "--base zqxj-part --stage 2"
    run(f"train {kind} zqxj-data -o zqxj-run {options} {TRAIN}")
    generate = "generate --per-class 1 --source zqxj-data --steps 1 --seed 0 --no-copy-check --lossless -q"
    run(f"{generate} -m zqxj-run -o before")
    run("convert zqxj-run -o model")
    for name in "zqxj-run", "zqxj-part", "zqxj-vae":
        shutil.rmtree(name, ignore_errors=True)
    run(f"convert {shutil.move('model', 'moved')} -o again")
    shutil.rmtree("moved")
    run(f"{generate} -m again -o after")
    assert files_in(Path("after/clips")) == files_in(Path("before/clips"))
    assert_unmarked("again", "before", "after")


def test_a_model_that_saw_test_patients_only_through_generated_clips_is_refused(capsys):
    hospital()
    run("prepare zqxj-videos -o real --labels zqxj-table.csv --size 16x16 --frames 4 -q")
    run(f"train colodiff real -o a --preset tiny --vae none --holdout 0 {TRAIN}")
    run("generate -m a --per-class 2 --steps 1 --no-copy-check -o from-a -q")
    run(f"train colodiff from-a -o b --preset tiny --vae none {TRAIN}")
    run(f"train colodiff real -o c --init b {TRAIN}")
    run("generate -m c --per-class 2 --steps 1 --no-copy-check -o from-c -q")
    run(f"evaluate real from-c -o report --trust-holdout {EVALUATE}", status=1)
    assert "saw the held-out patients" in capsys.readouterr().err


def test_generated_clips_among_the_videos_are_left_out():
    for number in range(2):
        write_video(Path(f"videos/polyp/{number}.mp4"), phantom(number).frames)
    run("generate --per-class 1 --by modality --steps 1 --frames 2 -o videos/synthetic -q")
    shutil.copy("videos/synthetic/clips/000001.mp4", "videos/polyp/2.mp4")
    with pytest.warns(UserWarning, match="colofast generated it"):
        dataset = open_dataset("videos")
    assert [clip.video for clip in dataset.clips] == ["polyp/0.mp4", "polyp/1.mp4"] and len(dataset.left_out) == 3


@pytest.mark.parametrize(
    ("copying_calls", "copies"), [(2, {"replaced": 1, "left_out": 0}), (9, {"replaced": 0, "left_out": 1})]
)
def test_generating_replaces_copies_a_bounded_number_of_times(monkeypatch, copying_calls, copies):
    real = write_clips(Path("real"), map(phantom, range(6)))
    run(f"train colodiff real -o run --preset tiny --vae none {TRAIN} --size 32x32")
    call, seeds = ColoDiffPipeline.__call__, []

    def remembering(*arguments, **options):
        result = call(*arguments, **options)
        seeds.append(options["generator"][0].initial_seed())
        if len(seeds) <= copying_calls:
            result.frames[0] = list(read_frames(real.path(real.clips[0])))[:4]
        return result

    monkeypatch.setattr(ColoDiffPipeline, "__call__", remembering)
    generate_dataset(load("run"), "out", model="run", per_class=1, by=["modality"], num_inference_steps=1)
    dataset = open_dataset("out")
    assert dataset.description["generator"]["copy_check"] == copies and not dataset.left_out
    assert len(dataset.clips) == 2 - copies["left_out"] and len(set(seeds)) == len(seeds) == min(copying_calls + 1, 4)
    assert (str(seeds[-1]) in Path("out/manifest.csv").read_text()) == bool(copies["replaced"])
    run("evaluate real out -o report --frame-network none -q")


def test_what_release_0_2_stored_resumes_and_evaluates(capsys):
    """Its run took a record number for a class and held out by video, and goes on so. The clips are the phantom's."""
    shutil.copytree(FIXTURES / "hospital_v2", ".", dirs_exist_ok=True)
    before = json.loads(next(Path("run/checkpoints").glob("*/state.json")).read_text())["data"]
    run("train colodiff videos -o run --resume --steps 2 -q")
    assert "began without screening" in capsys.readouterr().err
    after = json.loads(Path("run/checkpoints/step-00000002/state.json").read_text())["data"]
    assert after.items() >= before.items()
    load("run").save_pretrained("bare")
    for line in "convert run -o model", "convert bare -o model", "generate -m run --per-class 1 -o new":
        run(line, status=1)
        assert "mrn identify people" in capsys.readouterr().err
    run("generate -m run --per-class 2 --by finding --steps 1 -o new -q")
    assert "scrypt" not in Path("new/dataset.json").read_text()
    for synthetic in "synthetic", "new":
        run(f"evaluate videos {synthetic} -o {synthetic}-report --frame-network none")
        run(f"evaluate videos {synthetic} -o refused --holdout 0.3 {EVALUATE}", status=1)
        assert "saw the held-out patients" in capsys.readouterr().err  # another video of each

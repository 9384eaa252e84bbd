"""`colofast generate --per-class` and `--balance`, from the command line."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import weakref
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from colofast import load
from colofast.cli import main
from colofast.data import SYNTHETIC_NOTICE, Clip, open_dataset, read_frames, write_dataset
from colofast.data.provenance import groups_seen_by_generator
from colofast.models import EndoGen, EndoGenConfig, FrameCodec, PixelCodec, VQTokenizer, VQTokenizerConfig
from colofast.pipelines import ColoDiffPipeline
from colofast.store import save_model
from colofast.synthesis import generate_dataset
from tests.clips import files_in, write_tiny_vae
from tests.depthpilot.subjects import pixel_pipeline, some_depth, write_depth_estimator
from tests.models.subjects import random_model

ROOT = Path(__file__).parents[2]
FORMULA = "=1+1"
ATTRIBUTES = {"finding": ("normal", "polyp", FORMULA), "light": ("wli", "nbi")}
PATIENTS = {  # -> finding, split
    "Alice": ("normal", "train"),
    "Bruno": ("normal", "train"),
    "Chloe": ("normal", "train"),
    "Dmitri": ("polyp", "train"),
    "Elena": ("polyp", "val"),
    "Farid": ("polyp", "test"),
}
SMALL = "generate -m model --steps 2 --per-class 2 --by finding --batch-size 2 --seed 1 -q"
TRAIN = "train colodiff --vae none --size 8x8 --frames 3 --steps 1 --batch-size 2 -q"


def real_frames(number):
    return np.random.default_rng(number).integers(0, 256, (3, 8, 8, 3), np.uint8)


def tiny_model():
    return random_model(channels=3, latent_size=(8, 8), prediction="v", attributes=ATTRIBUTES)


@pytest.fixture(autouse=True)
def _work(tmp_path, monkeypatch):
    """An empty folder but for `model` and `real`."""
    pytest.importorskip("av")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # in half precision, a batch changes a clip more
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    torch.manual_seed(0)
    save_model("model", tiny_model(), fps=5, vae="none")
    rows = [
        (Clip(f"clips/{name}", name, {"finding": finding, "light": "nbi"}, split), real_frames(n), some_depth(n))
        for n, (name, (finding, split)) in enumerate(PATIENTS.items())
    ]
    write_dataset("real", rows, fps=8, synthetic=True)  # so that nothing looks for a border in this noise


def run(line):
    assert main(line.split()) == 0


def manifest(folder):
    with Path(folder, "manifest.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def frames_of(*path):
    return np.stack(list(read_frames(Path(*path))))


def assert_close(frames, expected):
    np.testing.assert_allclose(frames.astype(int), expected, atol=1)  # a batch rounds differently from one clip


@pytest.mark.parametrize("frames", [3, 7])
def test_the_manifest_tells_how_to_make_each_clip_again(frames):
    run(f"{SMALL} --batch-size 4 --label nbi --guidance 2 --frames {frames} --lossless -o out")
    dataset, rows = open_dataset("out"), manifest("out")
    assert (dataset.fps, dataset.description["synthetic"]) == (5, True)
    assert [row["finding"] for row in rows] == ["normal"] * 2 + ["polyp"] * 2 + [f"'{FORMULA}"] * 2
    assert dataset.clips[-1].labels == {"finding": FORMULA, "light": "nbi"}
    assert len({row["seed"] for row in rows}) == 6 and {row["model"] for row in rows} == {"ColoDiff"}
    for clip, row in zip(dataset.clips, rows, strict=True):
        options = f"--label {clip.labels['finding']} --label {row['light']} --seed {row['seed']} --frames {frames}"
        run(f"generate -m model --steps 2 --guidance 2 {options} -o again --overwrite")
        assert_close(frames_of("out", row["video"]), frames_of("again"))


def test_balancing_counts_the_training_clips_and_other_commands_read_the_result():
    run("generate -m model --steps 2 --balance real -o out")
    assert [clip.labels for clip in open_dataset("out").clips] == [{"finding": "polyp", "light": "nbi"}] * 2
    assert SYNTHETIC_NOTICE.encode() in Path("out/clips/000001.mp4").read_bytes()
    run("prepare out -o prepared -q")
    assert open_dataset("prepared").description["generator"] == open_dataset("out").description["generator"]
    assert len(open_dataset("prepared").clips) == 2
    run(f"{TRAIN} out --preset tiny -o run")


@pytest.mark.parametrize("storage", ["", "--lossless"])
def test_a_stopped_run_continues_to_the_same_files(monkeypatch, storage):
    call, calls = ColoDiffPipeline.__call__, []

    def stop_in_the_third_batch(*arguments, **options):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return call(*arguments, **options)

    stop_in_the_third_batch.__wrapped__ = call
    run(f"{SMALL} {storage} -o unbroken")
    monkeypatch.setattr(ColoDiffPipeline, "__call__", stop_in_the_third_batch)
    assert main(f"{SMALL} {storage} -o out".split()) == 130
    with pytest.raises(ValueError, match="not finished; run the same `colofast generate`"):
        open_dataset("out")
    Path("out/clips/.partial-killed").mkdir()
    Path("out/clips/.partial-killed/000005.mp4").write_text("half")
    run(f"{SMALL.replace('--seed 1', '')} {storage} -o out")  # the seed is remembered
    assert files_in(Path("out")) == files_in(Path("unbroken"))
    assert len(calls) == 4

    Path("out/labels.csv").write_text("edited")
    run(f"{SMALL} {storage} -o out")
    assert len(calls) == 4 and Path("out/labels.csv").read_text() == "edited"


@pytest.mark.parametrize(
    ("model", "default", "sampler", "is_recorded"),
    [
        ("model", "dpm++", "ddim", True),
        ("model", "dpm++", "ddim", False),
        ("model", "dpm++", "ancestral", True),
        ("depthpilot", "euler", "dpm++", True),
        ("depthpilot", "euler", "euler", False),
    ],
)
def test_a_stopped_run_keeps_the_sampler_that_it_began_with(model, default, sampler, is_recorded):
    pixel_pipeline().save_pretrained("depthpilot")
    command = f"generate -m {model} --steps 3 --per-class 1 --source real --seed 1 --lossless -q -o out"
    run(f"{command} --sampler {sampler}")
    whole, record = files_in(Path("out/clips")), Path("out/generate.json")
    assert all(f"sampler={sampler}".encode() in content for content in whole.values())
    if not is_recorded:  # as in tests/fixtures/synthetic_v1
        record.write_text(json.dumps({k: v for k, v in json.loads(record.read_text()).items() if k != "sampler"}))
    shutil.rmtree("out/clips/000002")
    Path("out/dataset.json").unlink()
    run(command)
    assert files_in(Path("out/clips")) == whole

    before = frames_of("out/clips/000002")
    run(f"{command} --overwrite")
    assert json.loads(record.read_text())["sampler"] == default
    assert np.array_equal(frames_of("out/clips/000002"), before) == (sampler == default)


@pytest.mark.skipif(sys.platform != "linux", reason="uses gloo on the loopback interface")
def test_two_processes_write_what_one_does():
    shared = {"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    shared |= {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    script = (
        f"import os, torch; torch.distributed.init_process_group('gloo', {Path('meeting').absolute().as_uri()!r},"
        "world_size=2, rank=int(os.environ['RANK']));"
        "from colofast.cli import main; from colofast.synthesis.folder import SyntheticFolder as F; w = F.write_clip;"
        "F.write_clip = lambda self, video, *rest: (print(video, end=' '), w(self, video, *rest));"
        f"raise SystemExit(main({SMALL.replace('--seed 1', '-o out').split()}))"
    )
    ranks = [{**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    processes = [subprocess.Popen([sys.executable, "-c", script], env=own, stdout=subprocess.PIPE) for own in ranks]
    try:
        written = [sorted(re.findall(rb"00000(\d)\.mp4", process.communicate(timeout=300)[0])) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert written == [[b"1", b"2", b"5", b"6"], [b"3", b"4"]]
    run(f"{SMALL} --seed {json.loads(Path('out/generate.json').read_text())['seed']} --device cpu -o alone")
    assert files_in(Path("out")) == files_in(Path("alone"))


def test_only_a_few_batches_are_ever_held():
    made, held = [], []

    class Watched(ColoDiffPipeline):
        def __call__(self, *arguments, **options):
            held.append(sum(reference() is not None for reference in made))
            clips = super().__call__(*arguments, **options)
            made.append(weakref.ref(clips.frames))
            return clips

    generate_dataset(Watched(tiny_model(), PixelCodec()), "out", per_class=4, batch_size=2, num_inference_steps=1)
    assert len(made) == 12 and 1 <= max(held) <= 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o out --steps 3", r"begun with other settings \(num_inference_steps\)"),
        ("-o out --sampler ddim", r"other settings \(sampler\)"),
        ("-o new --sampler euler", "unknown sampler 'euler'"),
        ("-o out --seed 2", r"other settings \(seed\)"),
        ("-o out --per-class 3", r"other settings \(classes and counts\)"),
        ("-o out -m other", r"other settings \(weights and precision\)"),
        ("-o out --overwrite --size 7x7", "multiples of 2"),
        ("-o real --overwrite", "holds files that `generate` did not write"),
        ("-o real/new --source real", "would pass for real"),
        ("-o new --steps 5000", "from 1 to 1000"),
        ("-o new --frames 5000", "from 1 to 256 frames"),
        ("-o new --per-class 99999999999", "from 1 to 1,000,000 clips"),
        ("-o new --batch-size 5000", "batch_size must be at most 1,024"),
        ("-o new --balance real", "leave out --per-class"),
        ("-o new --clips 3", "--clips does not apply to a dataset"),
        ("-o new.mp4", "a dataset is a folder"),
    ],
)
def test_a_refusal_is_one_line_and_changes_nothing(capsys, options, message):
    run(f"{SMALL} -o out")
    save_model("other", tiny_model(), fps=5, vae="none")
    before, _ = (files_in(Path()), sorted(Path().iterdir())), capsys.readouterr()
    assert main(f"{SMALL} {options}".split()) == 1
    assert re.fullmatch(f"error: .*{message}.*", capsys.readouterr().err.splitlines()[-1])
    assert (files_in(Path()), sorted(Path().iterdir())) == before


def test_overwriting_replaces_only_what_was_generated():
    run(f"{SMALL} -o out")
    Path("out/notes.txt").write_text("mine")
    for folder in "out", "fresh":
        run(f"{SMALL} --per-class 1 --seed 2 --overwrite -o {folder}")
    assert files_in(Path("out")) == files_in(Path("fresh")) | {"notes.txt": b"mine"}


def test_the_record_follows_a_model_back_through_runs_and_generated_clips(tmp_path):
    def seen(model):
        run(f"{SMALL} -m {model} --no-copy-check --overwrite -o out")
        return groups_seen_by_generator("out", open_dataset("real"))

    trained = ["Alice", "Bruno", "Chloe", "Dmitri"]
    run(f"{TRAIN} real --preset tiny -o first")
    write_dataset("more", [(Clip("clips/a", "Greta", {"finding": "polyp"}), real_frames(9))], fps=8, synthetic=True)
    run(f"{TRAIN} more --init first -o second")
    assert seen("second") == seen("first") == (trained, True)
    run(f"{TRAIN} out --preset tiny -o pupil")
    run(f"{TRAIN} out --init pupil -o pupil2")
    assert seen("pupil2") == (trained, True)

    # On another machine there are only the seals, and Greta could be anyone.
    seen("second")
    shutil.rmtree(tmp_path / "cache/colofast/generators")
    assert groups_seen_by_generator("out", open_dataset("real")) == (trained, False)
    assert groups_seen_by_generator("out", open_dataset("more")) == (["Greta"], False)

    run("convert first -o bare")  # what that was trained on is unknown
    run(f"{TRAIN} more --preset tiny -o first --overwrite")
    assert seen("second") == (trained, True)
    assert main(["convert", "bare", "-o", "first", "--overwrite"]) == 1
    load("bare").save_pretrained("first", overwrite=True)
    assert seen("first") == ([], False)
    run(f"{TRAIN} real --init bare -o third")
    assert seen("third") == (trained, False)


def test_evaluate_never_shows_real_clips_that_are_given_as_synthetic(capsys):
    run(f"{SMALL} -o out")
    assert main(["evaluate", "out", "real", "-o", "report", "--frame-network", "none"]) == 1
    assert "give the real clips first" in capsys.readouterr().err
    shutil.copytree("out/clips", "unmarked")
    for name, options in ("hidden", ""), ("shown", "--show-real"):
        run(f"evaluate real unmarked -o {name} --frame-network none {options}")
        assert ('alt="Synthetic clip"' in Path(name, "report.html").read_text("utf-8")) == bool(options)


def test_resuming_with_another_decoder_is_refused():
    def pipe(seed):
        return ColoDiffPipeline(model, FrameCodec.load(write_tiny_vae(Path(f"vae{seed}"), seed)))

    model = random_model(prediction="v", attributes=ATTRIBUTES)
    options = {"per_class": 1, "by": ["light"], "num_inference_steps": 1, "progress": False}
    generate_dataset(pipe(0), "out", **options)
    Path("out/dataset.json").unlink()
    with pytest.raises(ValueError, match=r"other settings \(frozen parts\)"):
        generate_dataset(pipe(1), "out", **options)
    record = json.loads(Path("out/generate.json").read_text())
    del record["frozen parts"]  # as in tests/fixtures/synthetic_v1
    Path("out/generate.json").write_text(json.dumps(record))
    generate_dataset(pipe(0), "out", **options)
    assert len(open_dataset("out").clips) == 2


def test_a_source_inside_the_output_is_never_deleted():
    run(f"{SMALL} -o out")
    before = files_in(Path("out"))
    with pytest.raises(ValueError, match="is being read"):
        generate_dataset(load("model"), "out", per_class=1, source=open_dataset("out/clips"), overwrite=True)
    assert files_in(Path("out")) == before


def test_the_first_format_still_opens():
    shutil.copytree(ROOT / "tests/fixtures/synthetic_v1", "old")
    assert groups_seen_by_generator("old", open_dataset(ROOT / "tests/fixtures/dataset_v1")).groups == ["patient1"]
    with pytest.raises(ValueError, match="begun with other settings") as refusal:
        generate_dataset(load("model"), "old", per_class=1)
    assert "seed" not in str(refusal.value) and "sampler" not in str(refusal.value)
    with pytest.raises(ValueError, match=r"other settings \(.*sampler"):
        generate_dataset(load("model"), "old", per_class=1, sampler="dpm++")


def test_endogen():
    tokenizer = VQTokenizer(VQTokenizerConfig.preset("tiny-8", widths=(8, 8), latent_channels=8, vocab_size=32))
    save_model("tokenizer", tokenizer)
    sizes = {"depth": 1, "width": 64, "heads": 1, "vocab_size": 32, "grid_size": 2, "frames": 4, "downscale": 8}
    model = EndoGen(EndoGenConfig(**sizes, attributes=ATTRIBUTES))
    torch.nn.init.normal_(model.output.weight)
    save_model("endogen", model, fps=5, tokenizer="tokenizer")
    run("generate -m endogen --per-class 2 --source real --top-k 20 --lossless -o out")
    pipe, rows = load("endogen"), manifest("out")
    assert Counter(row["finding"] for row in rows) == {"normal": 2, "polyp": 2}
    for row in rows:
        label, generator = {name: row[name] for name in ATTRIBUTES}, torch.Generator().manual_seed(int(row["seed"]))
        assert_close(frames_of("out", row["video"]), pipe(label, top_k=20, generator=generator).frames[0])
    with pytest.raises(ValueError, match="'ddim' does not apply"):
        generate_dataset(pipe, "new", per_class=1, sampler="ddim")


def test_depthpilot_takes_depth_a_frame_and_labels_from_training_clips(capsys):
    pixel_pipeline().save_pretrained("depthpilot")
    np.save("real/depth/Bruno.npy", some_depth()[:2])
    run("generate -m depthpilot --per-class 3 --source real --steps 2 --batch-size 4 --lossless -o out")
    assert re.search("left out, because .*Bruno", capsys.readouterr().err)
    pipe, rows = load("depthpilot"), manifest("out")
    assert [row["source"] + row["finding"] for row in rows] == ["1normal", "3normal", "1normal", *["4polyp"] * 3]
    for row in rows[1:4]:
        number, generator = int(row["source"]) - 1, torch.Generator().manual_seed(int(row["seed"]))
        alone = pipe(some_depth(number), real_frames(number)[0], num_inference_steps=2, generator=generator)
        assert_close(frames_of("out", row["video"]), alone.frames[0])
    assert sorted(Counter(clip.group for clip in open_dataset("out").clips).values()) == [1, 2, 3]
    assert groups_seen_by_generator("out", open_dataset("real")) == (["Alice", "Chloe", "Dmitri"], False)
    assert not [name for name in PATIENTS if name.encode() in b"".join(files_in(Path("out")).values())]


def test_depthpilot_needs_real_clips_and_their_depth_or_an_estimator(capsys):
    pixel_pipeline().save_pretrained("depthpilot")
    shutil.rmtree("real/depth")
    for options, message in ("--per-class 1", "give --source"), ("--balance real", "real has no depth"):
        assert main(f"generate -m depthpilot {options} -o out".split()) == 1
        assert message in capsys.readouterr().err
    estimator = write_depth_estimator(Path("estimator").absolute())
    run(f"generate -m depthpilot --balance real --steps 1 --depth-model {estimator} -o out")
    assert len(open_dataset("out").clips) == 2
    assert json.loads(Path("out/generate.json").read_text())["depth_model"] == "a local model"

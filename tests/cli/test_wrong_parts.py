"""A frozen part or an option that will not do is refused before anything is written."""

import subprocess
import sys
from pathlib import Path

import pytest

from colofast.cli import main
from colofast.models.base import read_checkpoint
from colofast.pipelines import load_tokenizer
from colofast.store import load_model, save_model
from colofast.training.runs.folder import keep_model
from tests.cli.test_model_names import ADAPTER
from tests.models.subjects import random_model


@pytest.fixture(autouse=True)
def _in_a_folder_with_junk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    Path("junk.pt").write_text("junk junk")


@pytest.mark.parametrize("vae", ["empty", "junk.pt", "none"])
def test_convert_keeps_the_good_vae_when_it_is_given_a_wrong_one(vae):
    save_model("model", random_model(channels=4), vae="owner/name")
    (good := Path("model/parts/vae")).mkdir(parents=True)
    assert main(["convert", "model", "-o", "model", "--vae", vae, "--overwrite"]) == 1
    assert good.exists()
    assert load_model("model").parts == {"vae": "owner/name"}


def test_convert_checks_a_local_part_beside_one_on_the_hub(capsys):
    convert = ["convert", str(ADAPTER), "-o", "out", "--vae", "owner/name"]
    assert main([*convert, "--image-encoder", "empty"]) == 1
    assert "cannot load the image encoder" in capsys.readouterr().err
    assert main(convert) == 0


def test_save_model_records_what_opens_from_any_folder():
    model = random_model(channels=3)
    for vae in "empty", Path("empty"):
        save_model("model", model, overwrite=True, vae=vae)
        assert load_model("model").parts == {"vae": str(Path("empty").resolve())}
    for wrong, message in ({}, "with vae="), ({"vea": "none"}, "not vea"), ({"vae": "none", "fps": -1}, "positive"):
        with pytest.raises(ValueError, match=message):
            save_model("other", model, **wrong)


def test_a_run_of_the_wrong_class_is_not_kept():
    save_model("run", random_model(channels=3), vae="none")
    Path("run/checkpoints").mkdir()
    with pytest.raises(ValueError, match="run holds a model of class ColoDiff"):
        keep_model("run", load_tokenizer)
    assert not Path("run/kept").exists()


def test_junk_is_not_described_by_an_opcode():
    with pytest.raises(ValueError, match="torch cannot read it"):
        read_checkpoint("junk.pt")


def test_help_is_whole_and_offers_a_models_own_papers(capsys):
    main(["--help"])
    assert "..." not in capsys.readouterr().out.partition("Commands:")[2]
    main(["train", "endogen", "--help"])
    assert "paper's: endogen," in " ".join(capsys.readouterr().out.split())


def test_a_subpackage_is_reached_by_its_dotted_name():
    code = "import colofast; colofast.specs.SPECS; assert not hasattr(colofast, 'nothing')"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])

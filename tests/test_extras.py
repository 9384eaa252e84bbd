"""Without the extras' libraries, or with old ones, the demo runs and each other command says what to install."""

import json
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import colofast
from bench.rivals.autoencoder import random_vae
from colofast.cli import main
from colofast.data.phantom import render_phantom
from colofast.data.phantom.storing import phantom_labels
from colofast.data.writing import save_clips
from colofast.extras import EXTRAS, MissingExtra, naming_extras
from colofast.specs.colodiff import DEMO_FOLDER
from tests.patching.subjects import diffusers_latte, latte, shallow_svd

ROOT = Path(__file__).parents[1]
NEEDS = {
    "prepare videos -o out": "data",
    "prepare videos --labels table.xlsx -o out": "data",
    "train colodiff videos -o out": "train",
    "evaluate videos videos -o out": "evaluate",
    "evaluate videos videos --frame-network none -o out": "data",
    "generate --per-class 1 -o out": "train",
    "generate --model with_vae -o out": "models",
    "generate --model owner/name -o out": "models",
    "convert owner/name -o out": "models",
}
WORKS = ["phantom --clips 2 --size 32 --frames 2 -o phantom", "generate --steps 1 -o clip.mp4", "info"]
PLAIN_INSTALL = """
import contextlib, io, json, os, sys
libraries, commands, folder = json.loads(sys.argv[1])
sys.modules.update(dict.fromkeys(libraries))  # so that importing one fails
from colofast.cli import main
os.chdir(folder)
results = {}
for command in commands:
    with contextlib.redirect_stderr(io.StringIO()) as printed, contextlib.redirect_stdout(printed):
        results[command] = main(command.split()), printed.getvalue(), os.path.exists("out")
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def plainly(tmp_path_factory):
    """Each command's exit status, what it printed, and whether it left an output, from one process with no extra."""
    folder = tmp_path_factory.mktemp("plain")
    for seed in range(2):
        frames = render_phantom(seed, phantom_labels(seed), 4, 64, 64).frames
        save_clips(frames, folder / f"videos/class{seed}/{seed}.mp4", fps=8)
    (folder / "table.xlsx").write_bytes(b"PK\x03\x04")
    config = shutil.copytree(DEMO_FOLDER, folder / "with_vae") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"vae": str(folder / "vae")}))
    job = [[library for own in EXTRAS.values() for library in own], [*WORKS, *NEEDS], str(folder)]
    return json.loads(subprocess.check_output([sys.executable, "-c", PLAIN_INSTALL, json.dumps(job)], cwd=ROOT))


def test_the_plain_install_runs_the_demo_and_other_commands_name_their_extra(plainly):
    for command in WORKS:
        assert plainly[command][0] == 0, plainly[command]
    for command, extra in NEEDS.items():
        status, printed, left_output = plainly[command]
        assert (status, left_output) == (1, False), command
        assert re.fullmatch(rf'error: this needs \w+; run: pip install "colofast\[{extra}\]".*\n', printed), command
    assert re.search(r'models +lacks diffusers, .*; run: pip install "colofast\[models\]"', plainly["info"][1])


def test_info_finds_the_extras_that_are_there(capsys):
    assert main(["info"]) == 0
    assert re.findall(r"(\w+) +installed\n", capsys.readouterr().out.partition("Extras")[2]) == list(EXTRAS)


def test_each_extra_brings_the_libraries_that_it_is_named_for():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]

    def brought_by(name):
        for each in map(Requirement, declared[name]):
            yield canonicalize_name(each.name)
            for inner in each.extras:
                yield from brought_by(inner)

    owners = packages_distributions()
    for extra, libraries in EXTRAS.items():
        for library in libraries:
            assert set(brought_by(extra)) & set(map(canonicalize_name, owners[library])), (extra, library)


def test_a_library_that_lacks_a_name_is_too_old_and_other_errors_pass():
    with pytest.raises(MissingExtra, match=r"a newer huggingface_hub.*colofast\[models\]"), naming_extras():
        from huggingface_hub import a_later_function  # noqa: F401
    with pytest.raises(ModuleNotFoundError), naming_extras():
        import a_library_of_no_extra  # noqa: F401


@pytest.mark.parametrize("family", [diffusers_latte, shallow_svd, None], ids=["latte", "svd", "vae"])
def test_patch_leaves_the_layers_of_an_old_diffusers_and_says_so(family, monkeypatch):
    model = family().model if family else random_vae(small=True)
    monkeypatch.setattr("diffusers.__version__", "0.32.2")
    with pytest.warns(UserWarning, match=r"it is from diffusers 0\.32\.2, and colofast knows 0\.33 and later"):
        assert not colofast.patch(model).swapped
    assert colofast.patch(latte().model).swapped
    monkeypatch.setattr("diffusers.__version__", "0.33.1")
    assert colofast.patch(model).swapped

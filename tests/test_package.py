import re
import subprocess
import sys
from pathlib import Path

import pytest

from colofast.files import staged


def imported_after(code):
    script = f"import sys, colofast; {code}; print(*sys.modules)"
    return set(
        subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[1], text=True).split()
    )


def test_importing_the_package_does_not_import_torch():
    assert "torch" not in imported_after("pass")


def test_ops_and_modules_import_no_model_library():
    found = imported_after("colofast.ops.kan_linear, colofast.nn.KANLinear, colofast.backend, colofast.patch")
    assert not found & {"diffusers", "transformers", "huggingface_hub", "safetensors", "av"}


def test_kernels_import_nothing_above_them():
    sources = [path.read_text("utf-8") for path in (Path(__file__).parents[1] / "kernels").glob("*.py")]
    assert set(re.findall(r"(?:from|import) (colofast\.?\w*)", "".join(sources))) == {"colofast.kernels"}


def test_staging_replaces_a_folder_whole(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/old").touch()
    with staged(tmp_path / "out", overwrite=True) as scratch:
        scratch.mkdir()
        (scratch / "new").touch()
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "new"]


def test_staging_keeps_a_file_that_appeared_meanwhile(tmp_path):
    with pytest.raises(ValueError, match="already exists"), staged(tmp_path / "out") as scratch:
        scratch.write_text("ours")
        (tmp_path / "out").write_text("theirs")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["theirs"]

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

from colofast.cli import build_app
from colofast.files import staged

ROOT = Path(__file__).parents[1]


def imported_after(code):
    script = f"import sys, colofast; {code}; print(*sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    return set(printed.splitlines()[-1].split())


def test_importing_the_package_does_not_import_torch():
    assert "torch" not in imported_after("pass")


def test_no_commands_help_imports_torch_or_numpy():
    def paths(command):
        below = getattr(command, "commands", {})
        return [[], *([name, *rest] for name, each in below.items() for rest in paths(each))]

    commands = paths(get_command(build_app()))
    assert ["train", "colodiff"] in commands
    code = f"from colofast.cli import main; assert not any(main([*each, '--help']) for each in {commands})"
    assert not imported_after(code) & {"torch", "numpy"}


def test_ops_and_modules_import_no_model_library():
    found = imported_after("colofast.ops.kan_linear, colofast.nn.KANLinear, colofast.backend, colofast.patch")
    assert not found & {"diffusers", "transformers", "huggingface_hub", "safetensors", "av"}


def test_kernels_import_nothing_above_them():
    sources = [path.read_text("utf-8") for path in (ROOT / "kernels").glob("*.py")]
    assert set(re.findall(r"(?:from|import) (colofast\.?\w*)", "".join(sources))) == {"colofast.kernels"}


def imported_modules(source, modules):
    """What the source imports anywhere, in functions and under TYPE_CHECKING too.

    The version does not count: it is a constant, in an `__init__` whose re-exports are lazy.
    """
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would be missed"
            names = (f"{node.module}.{alias.name}" for alias in node.names if alias.name != "__version__")
            yield from (name if name in modules else node.module for name in names)


def test_there_is_no_import_circle():
    files = {path: path.relative_to(ROOT) for path in ROOT.glob("colofast/**/*.py")}
    files |= {path: "colofast" / path.relative_to(ROOT) for path in ROOT.glob("kernels/**/*.py")}
    modules = {".".join(name.with_suffix("").parts).removesuffix(".__init__"): path for path, name in files.items()}
    graph = {name: set(imported_modules(path.read_bytes(), modules)) & set(modules) for name, path in modules.items()}
    assert "colofast.cli.generate" in graph["colofast.cli"] and any(
        graph[name] for name in graph if ".kernels." in name
    )
    graphlib.TopologicalSorter(graph).prepare()  # raises with the circle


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

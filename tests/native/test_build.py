"""The source distribution holds all that the build needs, and builds with or without a compiler."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

pytest.importorskip("pybind11")
pytest.importorskip("build")

ROOT = Path(__file__).parents[2]


def build(kind, source, **environment):
    command = [sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", f"--{kind}", source]
    subprocess.run(command, check=True, env={**os.environ, **environment})
    (made,) = (source / "dist").iterdir()
    return made


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    source = tmp_path_factory.mktemp("sdist") / "source"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info"))
    return build("sdist", source)


@pytest.fixture
def unpacked(sdist, tmp_path):
    with tarfile.open(sdist) as archive:
        archive.extractall(tmp_path, filter="data")
    (source,) = tmp_path.iterdir()
    return source


def extensions(wheel):
    """After checking that the wheel has each file of the package, and no other."""
    files = {path.relative_to(ROOT) for path in ROOT.glob("colofast/**/[!.]*.*")}
    files |= {"colofast" / path.relative_to(ROOT) for path in ROOT.glob("kernels/**/[!.]*.*")}
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if name.startswith("colofast/")}
    built = [name for name in names if name.endswith((".so", ".pyd"))]
    assert names - set(built) == {path.as_posix() for path in files if path.suffix not in (".pyc", ".so", ".pyd")}
    return built


def test_sdist_holds_the_cpp_sources(unpacked):
    assert (unpacked / "CMakeLists.txt").is_file()
    sources = [path.relative_to(ROOT) for path in ROOT.glob("csrc/**/[!.]*.*")]
    assert sources
    assert [path for path in sources if not (unpacked / path).is_file()] == []


def test_wheel_builds_without_a_compiler_and_has_every_file(unpacked):
    assert extensions(build("wheel", unpacked, CXX=str(unpacked / "no-compiler"))) == []


@pytest.mark.slow
def test_wheel_from_sdist_has_the_extension(unpacked):
    assert len(extensions(build("wheel", unpacked))) == 1

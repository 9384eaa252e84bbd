"""Finds the packages, and builds `colofast._C` with CMake and Ninja. The rest is in pyproject.toml."""

import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError


class CMakeBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        target = Path(self.get_ext_fullpath(extension.name))
        build = Path(self.build_temp).resolve() / "cmake"
        configure = [
            *("cmake", "--fresh", "-G", "Ninja", "-S", str(Path(__file__).parent), "-B", str(build)),
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        ]
        try:
            subprocess.run(configure, check=True)
            subprocess.run(["cmake", "--build", str(build)], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(f"{error} The CPU back end needs GCC or Clang; installing without it.") from error
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # a running process may have the old file mapped
        shutil.copy(build / target.name, target)


setup(
    # kernels/ has no __init__.py: with one, diffusers takes it for Hugging Face's `kernels` when run from a checkout.
    package_dir={"colofast": "colofast", "colofast.kernels": "kernels"},
    packages=sorted({*find_namespace_packages(include=["colofast*"]), "colofast.kernels", "colofast.kernels.configs"}),
    # Optional: setuptools turns its CompileError into a warning, and the install goes on.
    ext_modules=[Extension("colofast._C", sources=[], optional=True)],
    cmdclass={"build_ext": CMakeBuild},
)

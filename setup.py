"""Builds ccfftool._kernels with CMake. The rest of the build is in pyproject.toml."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        destination = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        options = [
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DCCFFTOOL_CUDA={os.environ.get('CCFFTOOL_CUDA', 'ON')}",
        ]
        # A fresh folder each time: CMake's cache would name an earlier build environment.
        with tempfile.TemporaryDirectory() as build:
            for arguments in (
                ["-S", str(Path(__file__).parent), "-B", build, *options],
                ["--build", build, "--config", "Release", "--parallel"],
                ["--install", build, "--config", "Release", "--prefix", str(destination)],
            ):
                subprocess.run(["cmake", *arguments], check=True)


setup(ext_modules=[Extension("ccfftool._kernels", [])], cmdclass={"build_ext": CMakeBuild})

"""Machines that this one is not, made of programs and packages put first on the paths."""

import importlib.metadata
import os
import shutil
from pathlib import Path

import pytest

needs_no_gpu = pytest.mark.skipif(
    bool(shutil.which("nvidia-smi") or importlib.metadata.entry_points(group="jax_plugins")),
    reason="a real GPU install would show through the made-up one",
)
NO_EGL = {"__EGL_VENDOR_LIBRARY_FILENAMES": os.devnull}
# MuJoCo refuses OSMesa when PyOpenGL is tied to another platform.
NO_GL = NO_EGL | {"PYOPENGL_PLATFORM": "egl"}


class Machine:
    """Pass `variables` to a command to run it here."""

    def __init__(self, folder: Path):
        self.folder = folder / "machine"
        self.folder.mkdir()
        self.variables = {
            "PATH": f"{self.folder}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(self.folder),
            "JAX_PLATFORMS": "",
            "MUJOCO_GL": "",
        }

    def program(self, name, script):
        (file := self.folder / name).write_text(f"#!/bin/sh\n{script}\n")
        file.chmod(0o755)
        return str(file)

    def module(self, name, code):
        (self.folder / f"{name}.py").write_text(code)

    def package(self, name, version, group=None, module=None):
        (info := self.folder / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        if group:
            (info / "entry_points.txt").write_text(f"[{group}]\n{module} = {module}\n")

    def without(self, *modules):
        self.module("sitecustomize", f"import sys\nsys.modules.update(dict.fromkeys({modules}))")

    def card(self, driver="570.86.10", count=1):
        self.program("nvidia-smi", f"echo 'NVIDIA A100, {driver}'\n" * count)

    def plugin(self, code, name="some-plugin", version="1"):
        """JAX runs `code` as it starts."""
        self.module(module := name.replace("-", "_"), f"def initialize():\n    {code}")
        self.package(name, version, "jax_plugins", module)

    def cuda_build(self, cuda, version=None):
        """One that fails to start."""
        version = version or importlib.metadata.version("jaxlib")
        failure = "raise RuntimeError('Unable to load cuDNN.') from OSError('libcudnn.so.9')"
        self.plugin(failure, f"jax-cuda{cuda}-pjrt", version)
        self.package(f"jax-cuda{cuda}-plugin", version)

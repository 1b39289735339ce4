"""What setup.py builds from the source distribution, and what it does when a tool is missing."""

import os
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

setuptools = pytest.importorskip("setuptools", minversion="70.1")
pytest.importorskip("ninja")
pytest.importorskip("pybind11")

ROOT = Path(__file__).parents[1]
SETTINGS = ("SPARSEPOOL_CUDA", "SPARSEPOOL_CPU", "SPARSEPOOL_PORTABLE", "TORCH_CUDA_ARCH_LIST", "CUDA_HOME")
QUICK_BUILD = {"SPARSEPOOL_CUDA": "0", "SPARSEPOOL_CPU": "generic", "CXXFLAGS": "-O0"}
USE = """
import torch, sparsepool as sp
from sparsepool.segment.cli import main
x = sp.SparseTensor.from_dense(torch.ones(1, 1, 3))
print(sp.functional.submanifold_conv(x, torch.ones(1, 3, 1)).features.flatten().tolist())
main(["info"])
"""


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in SETTINGS:
        monkeypatch.delenv(name, raising=False)


def python(folder, script, **settings):
    command, environment = [sys.executable, "-c", script], os.environ | settings
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def build(kind, folder, **settings):
    return python(folder, f"from setuptools import build_meta; build_meta.build_{kind}('dist')", **settings)


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    for name in "setup.py", "pyproject.toml", "MANIFEST.in", "README.md":
        shutil.copy(ROOT / name, folder)
    for name in "csrc", "sparsepool":
        shutil.copytree(ROOT / name, folder / name)
    result = build("sdist", folder, **QUICK_BUILD)
    assert result.returncode == 0, result.stderr
    return next(folder.glob("dist/*.tar.gz"))


@pytest.fixture
def source(sdist, tmp_path):
    subprocess.run(["tar", "-xf", sdist, "--strip-components=1"], cwd=tmp_path, check=True)
    return tmp_path


def install_and_use(source, **settings):
    """The build's messages, the wheel's modules, and what `sparsepool info` says from that wheel."""
    built = build("wheel", source, **settings)
    assert built.returncode == 0, built.stdout + built.stderr
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(source / "site")
    assert (source / "site/sparsepool/py.typed").exists()
    used = python(source / "site", USE)
    assert used.stdout.startswith("[2.0, 3.0, 2.0]"), used.stderr
    return built.stderr, [path.name.split(".")[0] for path in source.glob("site/**/*.so")], used.stdout


def test_the_sdist_holds_every_source_and_no_binary(source):
    def sources(root):
        return {
            path.relative_to(root) for path in [*root.glob("csrc/**/*.*"), *root.glob("sparsepool/**/*.py")]
        }

    assert sources(source) == sources(ROOT)
    assert not list(source.glob("**/*.so"))


def test_a_cpu_only_build_works_says_so_and_ships_nothing_stale(source):
    stale = source / "lib/sparsepool/kernels/_cuda.so"
    stale.parent.mkdir(parents=True)
    stale.touch()
    (source / "setup.cfg").write_text("[build]\nbuild_lib = lib\n")
    messages, modules, info = install_and_use(source, **QUICK_BUILD)
    assert modules == ["_generic"]
    assert "CPU only" in messages and "CPU only" in info
    assert "CPU kernels, generic" in info


def test_without_a_compiler_the_portable_path_works_and_says_why(source):
    messages, modules, info = install_and_use(source, CXX="no-such-compiler")
    assert modules == []
    assert "no-such-compiler is not a working C++17 compiler" in messages
    assert "no C++ compiler" in info


def test_a_compile_error_fails_the_install(source):
    (source / "csrc/interface/types.h").write_text('#include "missing.h"\n')
    result = build("wheel", source, **QUICK_BUILD)
    assert result.returncode != 0
    assert "missing.h" in result.stdout and "did not compile" in result.stderr
    assert not list(source.glob("dist/*.whl"))


@pytest.fixture
def plan(monkeypatch, tmp_path):
    """The modules that setup.py would build, on a machine with a given card and maybe an nvcc."""

    def tool(name, output):
        (tmp_path / name).write_text(f"#!/bin/sh\necho {output}\n")
        (tmp_path / name).chmod(0o755)

    def plan(card="", nvcc=True, **settings):
        tool("nvidia-smi", card)
        tool("nvcc", "sm_75 sm_80 sm_86 sm_89 sm_90 sm_100")
        if not nvcc:
            monkeypatch.setattr(shutil, "which", lambda _: None)
        for name, value in {"PATH": f"{tmp_path}:{os.environ['PATH']}", **settings}.items():
            monkeypatch.setenv(name, value)
        arguments = {}
        monkeypatch.setattr(setuptools, "setup", arguments.update)
        runpy.run_path(str(ROOT / "setup.py"))
        return {module.backend: module for module in arguments["ext_modules"]}

    return plan


@pytest.mark.parametrize(
    ("card", "listed", "codes"),
    [
        ("8.6", "", "sm_86"),
        ("9.0", "", "sm_90a"),
        ("8.6", "7.5;8.0 9.0+PTX", "sm_80 sm_90a compute_90"),
        ("", "", "sm_80 compute_80 sm_90a sm_100"),
        ("12.0", "", "sm_80 compute_80 sm_90a sm_100"),
    ],
)
def test_the_gpus_are_those_listed_else_those_present_else_all(plan, card, listed, codes):
    flags = plan(card, TORCH_CUDA_ARCH_LIST=listed)["cuda"].link
    assert [flag.split(",code=")[1] for flag in flags if ",code=" in flag] == codes.split()


def test_without_nvcc_the_build_is_for_the_cpu_and_says_so(plan, capsys):
    modules = plan(nvcc=False)
    assert "generic" in modules and "cuda" not in modules
    assert "nvcc is neither on PATH nor in CUDA_HOME/bin" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"SPARSEPOOL_CUDA": "1", "nvcc": False}, "but nvcc is neither"),
        ({"SPARSEPOOL_CUDA": "1", "CXX": "no-such-compiler"}, "but no-such-compiler is not"),
        ({"SPARSEPOOL_CUDA": "1", "TORCH_CUDA_ARCH_LIST": "7.5"}, "but there is no target"),
        ({"SPARSEPOOL_CUDA": "yes"}, "SPARSEPOOL_CUDA is 'yes'"),
        ({"SPARSEPOOL_CPU": "sse"}, "SPARSEPOOL_CPU is 'sse'"),
        ({"TORCH_CUDA_ARCH_LIST": "Ampere"}, "has 'Ampere'"),
    ],
)
def test_a_setting_that_cannot_be_met_stops_the_build(plan, settings, message):
    with pytest.raises(SystemExit, match=message):
        plan(**settings)

"""What setup.py builds from the source distribution, and what it does when a tool is missing."""

import importlib.metadata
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
    return python(
        folder, f"import backend; backend.build_{kind}('dist')", PYTHONPATH="build_support", **settings
    )


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    for name in "setup.py", "pyproject.toml", "MANIFEST.in", "README.md":
        shutil.copy(ROOT / name, folder)
    for name in "build_support", "csrc", "sparsepool":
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
        patterns = "build_support/*.py", "csrc/**/*.*", "sparsepool/**/*.py"
        paths = {path.relative_to(root) for pattern in patterns for path in root.glob(pattern)}
        return {path for path in paths if path.suffix != ".pyc"}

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


FAKE_NVCC = """#!/bin/sh
case $1 in
  --version) echo "Cuda compilation tools, release {version}, V{version}.1";;
  --list-gpu-code) echo {codes};;
  *) {compile};;
esac
"""
CODES = {"11.4": "sm_75 sm_80", "11.8": "sm_75 sm_80 sm_86 sm_89 sm_90"}
CODES["12.4"] = CODES["11.8"]
CODES["13.0"] = CODES["11.8"] + " sm_100 sm_120"


class Machine:
    """A machine with no card, driver or toolkit until a test gives it some."""

    def __init__(self, monkeypatch, folder):
        self.monkeypatch, self.folder = monkeypatch, folder
        monkeypatch.syspath_prepend(ROOT / "build_support")
        self.toolkit = importlib.import_module("toolkit")
        monkeypatch.setattr(self.toolkit, "TOOLKITS", folder)
        monkeypatch.setenv("PATH", f"{folder / 'bin'}:{os.environ['PATH']}")
        wheels = importlib.metadata.distributions
        monkeypatch.setattr(
            importlib.metadata, "distributions", lambda **by: wheels(path=[str(folder)], **by)
        )
        self.program("bin/nvcc", "#!/bin/sh\nexit 1\n")
        self.gpu("", None)

    def program(self, path, text):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_text(text)
        (self.folder / path).chmod(0o755)
        return str(self.folder / path)

    def gpu(self, card, driver=13):
        self.program("bin/nvidia-smi", f"#!/bin/sh\necho {card}\n")
        self.monkeypatch.setattr(self.toolkit, "driver_major", lambda: driver)

    def nvcc(self, version, folder=".", compile="true"):
        text = FAKE_NVCC.format(version=version, codes=CODES[version], compile=compile)
        return self.program(f"{folder}/bin/nvcc", text)

    def compiler_wheels(self):
        self.program("nvidia_cuda_nvcc-13.0.88.dist-info/METADATA", "Name: nvidia-cuda-nvcc\n")
        return self.nvcc("13.0", "nvidia/cu13")

    def downloads(self):
        return importlib.import_module("backend").get_requires_for_build_wheel()

    def plan(self, **settings):
        """The modules that setup.py would build."""
        for name, value in settings.items():
            self.monkeypatch.setenv(name, value)
        arguments = {}
        self.monkeypatch.setattr(setuptools, "setup", arguments.update)
        runpy.run_path(str(ROOT / "setup.py"))
        return {module.backend: module for module in arguments["ext_modules"]}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return Machine(monkeypatch, tmp_path)


@pytest.mark.parametrize(
    ("version", "card", "listed", "codes", "left_out"),
    [
        ("13.0", "8.6", "", "sm_86", ""),
        ("13.0", "7.5", "", "sm_75", ""),
        ("13.0", "9.0", "", "sm_90a", ""),
        ("13.0", "8.6", "7.0;8.0 9.0+PTX", "sm_80 sm_90a compute_90", "sm_70 is"),
        ("13.0", "", "", "sm_75 sm_80 compute_80 sm_90a sm_100 sm_120", ""),
        ("12.4", "", "", "sm_75 sm_80 compute_80 sm_90a", "sm_120 is"),
        ("12.4", "12.0", "", "sm_80 compute_80", "sm_120 is"),
        ("12.4", "", "9.0 10.0", "sm_80 compute_80 sm_90a", "sm_100 is"),
        ("11.8", "9.0", "", "sm_90", "the wgmma kernels are"),
    ],
)
def test_nvcc_builds_what_it_can_and_says_what_it_left_out(
    machine, capsys, version, card, listed, codes, left_out
):
    machine.gpu(card)
    machine.nvcc(version)
    cuda = machine.plan(TORCH_CUDA_ARCH_LIST=listed)["cuda"]
    assert [flag.split(",code=")[1] for flag in cuda.link if ",code=" in flag] == codes.split()
    assert any("wgmma" in name for name in cuda.objects) == ("sm_90a" in codes)
    assert (f"{left_out} left out" in capsys.readouterr().err) == bool(left_out)


@pytest.mark.parametrize(
    ("card", "driver", "version", "choice", "downloads"),
    [
        ("8.6", 13, None, "", True),
        ("8.6", 13, "11.4", "", True),
        ("", None, None, "1", True),
        ("8.6", 13, "12.4", "", False),
        ("8.6", 13, None, "0", False),
        ("8.6", 12, None, "1", False),
        ("6.1", 13, None, "", False),
        ("", None, None, "", False),
        ("", 13, None, "", False),
    ],
)
def test_the_compiler_wheels_are_fetched_only_where_they_help(
    machine, monkeypatch, card, driver, version, choice, downloads
):
    machine.gpu(card, driver)
    if version:
        machine.nvcc(version)
    monkeypatch.setenv("SPARSEPOOL_CUDA", choice)
    assert machine.downloads() == [machine.toolkit.WHEELS] * downloads


def test_the_compiler_wheels_stand_in_for_a_toolkit_that_does_not_work(machine, capsys):
    machine.gpu("8.9")
    machine.nvcc("12.4", compile="echo 'error: unsupported GNU version' >&2; exit 1")
    assert machine.downloads()
    from_wheels = machine.compiler_wheels()
    assert machine.plan()["cuda"].link[0] == from_wheels
    assert "unsupported GNU version" in capsys.readouterr().err


def test_a_toolkit_too_new_for_the_driver_gives_way_to_an_older_one(machine, capsys):
    machine.gpu("8.6", driver=12)
    machine.nvcc("13.0")
    assert "cuda" not in machine.plan()
    assert "too new for the driver, which runs CUDA 12" in capsys.readouterr().err
    older = machine.nvcc("12.4", "cuda-12.4")
    assert machine.plan()["cuda"].link[0] == older


def test_without_nvcc_the_build_is_for_the_cpu_and_says_so(machine, capsys):
    modules = machine.plan()
    assert "generic" in modules and "cuda" not in modules
    assert "no nvcc that will do is on PATH or in CUDA_HOME/bin" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("version", "settings", "message"),
    [
        ("11.4", {"SPARSEPOOL_CUDA": "1"}, "but no nvcc"),
        ("13.0", {"SPARSEPOOL_CUDA": "1", "CXX": "no-such-compiler"}, "but no-such-compiler is not"),
        ("13.0", {"SPARSEPOOL_CUDA": "1", "TORCH_CUDA_ARCH_LIST": "7.0"}, "but there is no target"),
        ("13.0", {"SPARSEPOOL_CUDA": "yes"}, "SPARSEPOOL_CUDA is 'yes'"),
        ("13.0", {"SPARSEPOOL_CPU": "sse"}, "SPARSEPOOL_CPU is 'sse'"),
        ("13.0", {"TORCH_CUDA_ARCH_LIST": "Ampere"}, "has 'Ampere'"),
    ],
)
def test_a_setting_that_cannot_be_met_stops_the_build(machine, version, settings, message):
    machine.nvcc(version)
    with pytest.raises(SystemExit, match=message):
        machine.plan(**settings)

"""Builds the kernels with ninja: one extension module for CUDA and one for each CPU instruction set.

No module includes a torch header, so one build serves every torch version and building needs no torch.
"""

import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zlib
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent / "build_support"))
import toolkit
from toolkit import setting, tell

CSRC = Path(__file__).resolve().parent / "csrc"
CXX = shlex.split(os.environ.get("CXX") or "c++")
CXXFLAGS = shlex.split(os.environ.get("CXXFLAGS", ""))
SHARED = ["-shared", *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else [])]
COMMON = ["-std=c++17", "-O3", f"-I{CSRC}"]
HOST = ["-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-fno-trapping-math", "-Wall"]

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
INSTRUCTION_SETS = {"generic": [], "avx2": AVX2, "avx512": AVX512}

NINJA_RULES = """\
rule compile
  command = $tool -MD -MF $out.d -c $in -o $out
  description = $out
  depfile = $out.d
  deps = gcc
rule link
  command = $tool $in -o $out
  description = $out
"""


def do_without(lack: str, outcome: str) -> list:
    """Build no modules and say why, unless the CUDA kernels were demanded."""
    if setting("SPARSEPOOL_CUDA", "0", "1") == "1":
        sys.exit(f"sparsepool: SPARSEPOOL_CUDA=1, but {lack}.")
    tell(f"{lack}, so {outcome}.")
    return []


def compiles(source: str, *flags: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        probe = Path(folder, "probe.cpp")
        probe.write_text(source + "\nint main() {}\n")
        try:
            command = [*CXX, *flags, str(probe), "-o", str(probe.with_suffix(""))]
            return subprocess.run(command, capture_output=True).returncode == 0
        except OSError:
            return False


class Module(Extension):
    """An extension module, with each object's source and command, and the command that links them."""

    def __init__(self, backend: str, commands: dict[Path, list[str]], link: list[str], *defines: str) -> None:
        super().__init__(f"sparsepool.kernels._{backend}", sources=[])
        includes = [f"-isystem{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))]
        bindings = [*CXX, *COMMON, *HOST, "-O2", "-I.", *includes, *defines]
        bindings += CXXFLAGS if backend in INSTRUCTION_SETS else []
        entry = [*bindings, f"-DSPARSEPOOL_ENTRY=PyInit__{backend}"]
        own = {CSRC / "bindings" / "entry.cpp": entry, **commands}
        shared = "cpu" if backend in INSTRUCTION_SETS else backend
        self.objects = {f"{shared}/bindings/module.cpp.o": (CSRC / "bindings" / "module.cpp", bindings)}
        self.objects |= {f"{backend}/{file.relative_to(CSRC)}.o": (file, tool) for file, tool in own.items()}
        self.backend, self.link = backend, link


def cpu_modules() -> list[Module]:
    names = list(INSTRUCTION_SETS) if platform.machine().lower() in ("x86_64", "amd64") else ["generic"]
    if (only := setting("SPARSEPOOL_CPU", *INSTRUCTION_SETS)) in names:
        names = [only]
    openmp = ["-fopenmp"] if compiles("#include <omp.h>", "-fopenmp") else []
    if not openmp:
        tell("the compiler has no OpenMP, so the CPU kernels will run on one thread.")
    modules = []
    for name in names:
        command = [*CXX, *COMMON, *HOST, *openmp, *INSTRUCTION_SETS[name], *CXXFLAGS]
        commands = dict.fromkeys(sorted(CSRC.glob("cpu/**/*.cpp")), command)
        modules.append(Module(name, commands, [*CXX, *SHARED, *openmp, *CXXFLAGS]))
    return modules


def cuda_modules() -> list[Module]:
    outcome = "this build is for the CPU only"
    if setting("SPARSEPOOL_CUDA", "0", "1") == "0":
        return do_without("SPARSEPOOL_CUDA is 0", outcome)
    nvcc, passed_over = toolkit.find_nvcc()
    for objection in passed_over:
        tell(f"{objection}.")
    if not nvcc:
        lack = "no nvcc that will do is on PATH or in CUDA_HOME/bin"
        if not toolkit.wheels_suit_driver():
            lack += f", and NVIDIA's compiler wheels need a driver for CUDA {toolkit.WHEELS_MAJOR}"
        return do_without(lack, outcome)
    if not (architectures := toolkit.architectures(nvcc)):
        return do_without(f"there is no target of sm_{toolkit.OLDEST_CARD} or later", outcome)
    wgmma, gencode = 90 in architectures and toolkit.has_wgmma(nvcc), toolkit.gencode(nvcc, architectures)
    command = [nvcc.path, *COMMON, "--expt-relaxed-constexpr", f"-Xcompiler={','.join(HOST)}"]
    command += [f"-DSPARSEPOOL_WGMMA={int(wgmma)}", "-Xfatbin=-compress-all"]
    commands = {}
    for source in sorted(CSRC.glob("cuda/**/*.cu")):
        if not source.stem.endswith("wgmma"):
            commands[source] = command + gencode
        elif wgmma:
            commands[source] = command + toolkit.gencode(nvcc, {90: False})
    built = " ".join(
        f"sm_{number}{'a' * (wgmma and number == 90)}{'+PTX' * ptx}" for number, ptx in architectures.items()
    )
    tell(f"the CUDA kernels are for {built}, by {nvcc}.")
    # nvcc links too, since it knows where a toolkit's static runtime lies. The wheels keep it in lib.
    link = [nvcc.path, "-shared", "-cudart=static", f"-L{Path(nvcc.path).parents[1] / 'lib'}", *gencode]
    return [Module("cuda", commands, link, f'-DSPARSEPOOL_GPUS="{built}"')]


def all_modules() -> list[Module]:
    outcome = "only the slow, portable path is installed"
    if sys.platform == "win32":
        return do_without("the kernels do not build on Windows", outcome)
    if not compiles("", "-std=c++17"):
        return do_without(f"{CXX[0]} is not a working C++17 compiler", outcome)
    if not compiles("#include <Python.h>", f"-I{sysconfig.get_path('include')}"):
        return do_without("Python's headers are missing", outcome)
    return cpu_modules() + cuda_modules()


class BuildWithNinja(build_ext):
    def build_extensions(self) -> None:
        # Not build_temp: pip makes that anew for each editable install, and nothing would be reused.
        flags = zlib.crc32(shlex.join(CXXFLAGS).encode())
        folder = CSRC.parent / "build" / f"ninja-{sys.implementation.cache_tag}-{flags:x}"
        folder.mkdir(parents=True, exist_ok=True)
        runpy.run_path(str(CSRC / "bindings" / "declare.py"))["write"](folder)
        steps = dict.fromkeys(step for module in self.extensions for step in self.steps(module))
        (folder / "build.ninja").write_text(NINJA_RULES + "".join(steps))
        program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
        jobs = os.environ.get("MAX_JOBS", str(os.cpu_count() or 1))
        if subprocess.run([program, "-C", str(folder), "-j", jobs]).returncode:
            sys.exit("sparsepool: the kernels did not compile. docs/install.md says how to do without them.")
        # What an earlier build with other settings left here would end up in the wheel.
        for stale in Path(self.build_lib).glob("sparsepool/kernels/*.so"):
            stale.unlink()
        for module in self.extensions:
            target = Path(self.get_ext_fullpath(module.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(folder / f"{module.backend}.so", target)

    @staticmethod
    def steps(module: Module) -> list[str]:
        def step(target: str, rule: str, inputs: list[str], tool: list[str]) -> str:
            paths = " ".join(re.sub(r"([$ :])", r"$\1", path) for path in inputs)
            return f"build {target}: {rule} {paths}\n  tool = {shlex.join(tool).replace('$', '$$')}\n"

        steps = [step(name, "compile", [str(file)], tool) for name, (file, tool) in module.objects.items()]
        return [*steps, step(f"{module.backend}.so", "link", list(module.objects), module.link)]


setup(ext_modules=all_modules(), cmdclass={"build_ext": BuildWithNinja})

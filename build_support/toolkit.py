"""Chooses the CUDA compiler, and the cards to build for. Run as a script, it prints what pip must add."""

import ctypes
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

OLDEST_NVCC = (11, 8)
OLDEST_CARD = 75
# One build a generation, since a card runs the code of an earlier one with its major version.
GENERATIONS = (75, 80, 90, 100, 120)
PTX_FOR_THE_REST = 80

# The wheels of CUDA 12 hold no nvcc. This package pins the parts to one release.
WHEELS_MAJOR = 13
WHEELS = "cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.2"
TOOLKITS = Path("/usr/local")


class Nvcc(NamedTuple):
    path: str
    version: tuple[int, int]

    def __str__(self) -> str:
        return f"nvcc {self.version[0]}.{self.version[1]} ({self.path})"


def tell(message: str) -> None:
    print(f"sparsepool: {message}", file=sys.stderr)


def setting(name: str, *choices: str) -> str:
    """An environment variable: one of `choices`, or empty."""
    value = os.environ.get(name, "")
    if value and value not in choices:
        sys.exit(f"sparsepool: {name} is {value!r}; expected one of {', '.join(choices)}.")
    return value


def output_of(*command: str) -> str:
    """What a command prints, or nothing if it is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def driver_major() -> int | None:
    """The newest major version of CUDA that the driver runs. None without a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000 or None


def cards() -> list[int]:
    """The compute capability of each card in this machine, such as 86."""
    text = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    return [int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)$", text, re.MULTILINE)]


def _installed_compilers() -> Iterator[Nvcc]:
    home = os.environ.get("CUDA_HOME")
    versioned = sorted(TOOLKITS.glob("cuda-*/bin/nvcc"), reverse=True)
    wheels = [
        wheel.locate_file(f"nvidia/cu{WHEELS_MAJOR}/bin/nvcc")
        for wheel in importlib.metadata.distributions(name="nvidia-cuda-nvcc")
    ]
    places = [
        *([f"{home}/bin/nvcc"] if home else []),
        "nvcc",
        TOOLKITS / "cuda/bin/nvcc",
        *versioned,
        *wheels,
    ]
    found = filter(None, (shutil.which(str(place)) for place in places))
    for path in dict.fromkeys(found):
        if release := re.search(r"release (\d+)\.(\d+)", output_of(path, "--version")):
            yield Nvcc(path, (int(release[1]), int(release[2])))


def _objection(nvcc: Nvcc) -> str:
    """Why a compiler cannot be used. Empty if it can."""
    if nvcc.version < OLDEST_NVCC:
        return f"is older than {OLDEST_NVCC[0]}.{OLDEST_NVCC[1]}"
    if (driver := driver_major()) and nvcc.version[0] > driver:
        return f"is too new for the driver, which runs CUDA {driver}"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.cu").write_text("#include <cuda_bf16.h>\n#include <mutex>\n")
        command = [nvcc.path, "-std=c++17", "-c", "probe.cu"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if result.returncode:
        errors = re.findall(r".*error.*", result.stderr) or [result.stderr]
        return f"does not work here ({errors[0].strip()})"
    return ""


def find_nvcc() -> tuple[Nvcc | None, list[str]]:
    """The first compiler that will do, and what was wrong with each one before it."""
    passed_over = []
    for nvcc in _installed_compilers():
        if not (objection := _objection(nvcc)):
            return nvcc, passed_over
        passed_over.append(f"{nvcc} {objection}")
    return None, passed_over


def wheels_suit_driver() -> bool:
    return (driver_major() or WHEELS_MAJOR) >= WHEELS_MAJOR


def compiler_requirements() -> list[str]:
    """NVIDIA's compiler wheels, if the kernels are wanted, no toolkit will do and the driver suits them."""
    choice = setting("SPARSEPOOL_CUDA", "0", "1")
    wanted = choice == "1" or (choice == "" and any(card >= OLDEST_CARD for card in cards()))
    needed = wanted and sys.platform == "linux" and wheels_suit_driver() and not find_nvcc()[0]
    return [WHEELS] if needed else []


def _wanted_architectures() -> dict[int, bool]:
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    if not listed:
        return dict.fromkeys(cards(), False)
    wanted = {}
    for entry in re.findall(r"[^;,\s]+", listed):
        if not (match := re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)):
            sys.exit(f"sparsepool: TORCH_CUDA_ARCH_LIST has {entry!r}; expected the form '8.6;9.0+PTX'.")
        wanted[int(match[1] + match[2])] = bool(match[3])
    return wanted


def architectures(nvcc: Nvcc) -> dict[int, bool]:
    """The compute capabilities to build, and whether each also gets PTX. It tells what it leaves out."""
    known = {int(number) for number in re.findall(r"sm_(\d+)", output_of(nvcc.path, "--list-gpu-code"))}
    wanted = _wanted_architectures() or {number: number == PTX_FOR_THE_REST for number in GENERATIONS}
    chosen = {number: ptx for number, ptx in wanted.items() if number >= OLDEST_CARD and number in known}
    for number in sorted(wanted.keys() - chosen.keys()):
        if number < OLDEST_CARD:
            tell(f"sm_{number} is left out: the kernels need sm_{OLDEST_CARD} or later.")
        else:
            tell(f"sm_{number} is left out: {nvcc} does not know it. Its driver will compile PTX instead.")
            chosen[PTX_FOR_THE_REST] = True
    if 90 in chosen and not has_wgmma(nvcc):
        tell(f"the wgmma kernels are left out: {nvcc} has no sm_90a. Hopper cards will run mma.sync instead.")
    return dict(sorted(chosen.items()))


def has_wgmma(nvcc: Nvcc) -> bool:
    return nvcc.version >= (12, 0)


def gencode(nvcc: Nvcc, chosen: dict[int, bool]) -> list[str]:
    flags = []
    for number, ptx in chosen.items():
        name = "90a" if number == 90 and has_wgmma(nvcc) else number  # wgmma exists in sm_90a alone.
        flags.append(f"-gencode=arch=compute_{name},code=sm_{name}")
        if ptx:
            flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    return flags


if __name__ == "__main__":
    print(*compiler_requirements(), sep="\n")

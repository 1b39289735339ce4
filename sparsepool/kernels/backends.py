"""Finds the compiled module that serves a device, and calls into it."""

import functools
import importlib
import importlib.util
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from sparsepool.kernels import internals
from sparsepool.kernels.internals import current_gpu, current_stream_handle, dispatch_modes
from sparsepool.kernels.padding import is_rehearsing

KERNEL_DTYPES = frozenset({torch.float32, torch.float16, torch.bfloat16})
_SERVED_DTYPES = KERNEL_DTYPES | {torch.int32}
INSTRUCTION_SETS = ("avx512", "avx2", "generic")
_REINSTALL = "reinstall sparsepool with pip's --no-cache-dir"


class Kernels(SimpleNamespace):
    """Has the constants of csrc/interface, and each kernel as a function of its struct's fields, by name.

    `empty(shape, strides, dtype)` gives room for a result.
    """


@dataclass
class Switches:
    """Which paths may be taken. The environment sets them for a process, `switched` for a while."""

    cpu: str = os.environ.get("SPARSEPOOL_CPU", INSTRUCTION_SETS[0])  # The widest instruction set to use.
    wgmma: bool = os.environ.get("SPARSEPOOL_WGMMA") != "0"
    portable: bool = os.environ.get("SPARSEPOOL_PORTABLE") == "1"
    multiprocessors: int = 2**31 - 1  # The most to plan for. With few, small layers get large tiles.
    capability: int = 0  # Of the card to plan for, such as 86; 0 for the card itself.


switches = Switches()


@contextmanager
def switched(**values: Any) -> Iterator[None]:
    before = dict(vars(switches))
    vars(switches).update(values)
    try:
        yield
    finally:
        vars(switches).update(before)


def _is_built(backend: str) -> bool:
    return importlib.util.find_spec(f"{__package__}._{backend}") is not None


@functools.cache
def _load(backend: str) -> ModuleType:
    return importlib.import_module(f"{__package__}._{backend}")


@functools.cache
def cpu_backend(widest: str) -> str | None:
    """The best instruction set up to `widest` that was built and that this processor runs."""
    if widest not in INSTRUCTION_SETS:
        raise ValueError(f"SPARSEPOOL_CPU is {widest!r}; expected one of {', '.join(INSTRUCTION_SETS)}.")
    supported = torch.backends.cpu.get_cpu_capability().lower()
    start = max(
        INSTRUCTION_SETS.index(name) if name in INSTRUCTION_SETS else 2 for name in (widest, supported)
    )
    return next(filter(_is_built, INSTRUCTION_SETS[start:]), None)


@functools.cache
def _cpu_module(widest: str) -> ModuleType | None:
    backend = cpu_backend(widest)
    return None if backend is None else _load(backend)


def are_vectors(rows: Tensor, channels: int, vectors: tuple) -> bool:
    """The quick test of csrc/bindings/vectors.h, which every module has for all devices."""
    module = _cpu_module(switches.cpu)
    return module is not None and module.are_vectors(rows, channels, vectors)


def _has_tensor_cores(index: int) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(index) >= (7, 5)


def _build_problem(index: int) -> str:
    """Why this build cannot serve a GPU that deserves kernels, and what to do. Empty if it can."""
    if not _is_built("cuda"):
        return (
            "it was built without CUDA. With a driver for CUDA 13, or an nvcc on PATH that the driver runs, "
            f"{_REINSTALL}."
        )
    if problem := _load("cuda").device_problem(index):
        major, minor = torch.cuda.get_device_capability(index)
        return (
            f"its kernels for {_load('cuda').gpus} do not load ({problem}). Update the driver to nvcc's "
            f"CUDA version, or set TORCH_CUDA_ARCH_LIST={major}.{minor} and {_REINSTALL}."
        )
    return ""


@functools.cache
def _serves_gpu(index: int) -> bool:
    if not _has_tensor_cores(index):
        return False
    if problem := _build_problem(index):
        warnings.warn(f"sparsepool takes its slow, portable path on cuda:{index}: {problem}", stacklevel=2)
    return not problem


def serves(tensor: Tensor) -> bool:
    """Whether there are kernels for this tensor's device and type."""
    if tensor.dtype not in _SERVED_DTYPES or switches.portable:
        return False
    if tensor.is_cuda:
        return _serves_gpu(tensor.get_device())
    return tensor.is_cpu and cpu_backend(switches.cpu) is not None


def _on_gpu(gpu: int, kernel: Callable[..., None], /, **fields: Any) -> None:
    """Scratch comes from the GPU that torch takes for the current one, whatever CUDA has been told."""
    with torch.cuda.device(gpu):
        kernel(**fields)


@functools.lru_cache(maxsize=256)
def _bind(backend: str, gpu: int, stream: int, workers: int, is_current_gpu: bool) -> Kernels:
    exports = _load(backend).bind(gpu, stream, workers, internals.allocate_block, internals.release_block)
    if is_current_gpu:
        return Kernels(empty=internals.empty_on_current_gpu, **exports)
    device = torch.device("cpu") if gpu < 0 else torch.device("cuda", gpu)
    for name, kernel in exports.items():
        if gpu >= 0 and callable(kernel):
            exports[name] = functools.partial(_on_gpu, gpu, kernel)
    return Kernels(empty=functools.partial(internals.empty_on, device), **exports)


def kernels_on(tensor: Tensor) -> Kernels:
    """The kernels for a tensor that is served, with torch's present stream or count of threads."""
    gpu = tensor.get_device()
    if gpu < 0:
        return _bind(cpu_backend(switches.cpu), gpu, 0, torch.get_num_threads(), False)
    workers = 1 if dispatch_modes() and is_rehearsing() else switches.multiprocessors
    return _bind("cuda", gpu, current_stream_handle(gpu), workers, gpu == current_gpu())


def kernels_serving(tensor: Tensor) -> Kernels | None:
    """`kernels_on(tensor)` if it is served. Each layer asks, so on a GPU it is one call."""
    if not tensor.is_cuda or dispatch_modes():
        return kernels_on(tensor) if serves(tensor) else None
    gpu = tensor.get_device()
    if switches.portable or tensor.dtype not in _SERVED_DTYPES or not _serves_gpu(gpu):
        return None
    return _bind("cuda", gpu, current_stream_handle(gpu), switches.multiprocessors, gpu == current_gpu())


def capture_id(gpu: int) -> Any:
    """What tells the CUDA graph that is being captured from every other."""
    return _load("cuda").capture_id(current_stream_handle(gpu)) if _serves_gpu(gpu) else object()


def _gpu_path(index: int) -> str:
    if not _has_tensor_cores(index):
        return "portable: the kernels need an NVIDIA card of sm_75 or later"
    if problem := _build_problem(index):
        return f"portable: {problem}"
    hopper = torch.cuda.get_device_capability(index) == (9, 0) and "sm_90a" in _load("cuda").gpus
    return f"CUDA kernels, {'wgmma' if hopper and switches.wgmma else 'mma.sync'}"


def describe() -> dict[str, str]:
    """What was built, and the path that each device takes."""
    cpu = cpu_backend(switches.cpu)
    no_compiler = f"portable: no C++ compiler with Python's headers was found. Install both and {_REINSTALL}."
    paths = {"cpu": f"CPU kernels, {cpu}, {torch.get_num_threads()} threads" if cpu else no_compiler}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        paths[f"cuda:{index} ({torch.cuda.get_device_name(index)})"] = _gpu_path(index)
    if torch.backends.mps.is_available():
        paths["mps"] = "portable"
    if switches.portable:
        paths = dict.fromkeys(paths, "portable: SPARSEPOOL_PORTABLE is set")
    return {
        "CPU kernels": ", ".join(filter(_is_built, INSTRUCTION_SETS)) or "none",
        "CUDA kernels": _load("cuda").gpus
        if _is_built("cuda")
        else "none: CPU only, for want of a card or an nvcc, or by SPARSEPOOL_CUDA=0",
        **paths,
    }

"""What the benchmarks share: fresh processes, a clock, and the results folder."""

import importlib.metadata
import json
import multiprocessing
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

RESULTS = Path(__file__).parent / "results"


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def fresh_process(prepare: Callable[..., None], *args: Any) -> ProcessPoolExecutor:
    """A process that starts on `prepare(*args)` at once. Many may start together; one alone is timed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    process = ProcessPoolExecutor(1, context, prepare, args)
    process.submit(int)
    return process


def await_all(processes: Sequence[ProcessPoolExecutor]) -> None:
    for process in processes:
        process.submit(int).result()


def milliseconds(step: Callable[[], object], device: str) -> float:
    """Wall-clock time, from an idle device to an idle device."""
    synchronize = torch.cuda.synchronize if device == "cuda" else int
    synchronize()
    began = time.perf_counter()
    step()
    synchronize()
    return 1000 * (time.perf_counter() - began)


def measure(steps: Sequence[Callable[[], object]], device: str, rounds: int) -> dict[str, float]:
    """The median time of the steps, after a round to warm up, and on a GPU their peak memory."""
    for step in steps:
        step()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    result = {"ms": round(statistics.median(milliseconds(step, device) for step in [*steps] * rounds), 3)}
    if device == "cuda":
        result["MiB"] = round(torch.cuda.max_memory_allocated() / 2**20)
    return result


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor())


def save(name: str, device: str, rows: list[dict[str, Any]]) -> None:
    peers = [d for d in importlib.metadata.distributions() if (d.name or "").startswith("spconv")]
    machine = {
        "device": torch.cuda.get_device_name() if device == "cuda" else _processor(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "spconv": ", ".join(f"{peer.name} {peer.version}" for peer in peers),
    }
    lines = ",\n".join(f"    {json.dumps(row)}" for row in rows)
    RESULTS.mkdir(exist_ok=True)
    text = f'{{\n  "machine": {json.dumps(machine)},\n  "rows": [\n{lines}\n  ]\n}}\n'
    (RESULTS / f"{name}-{device}.json").write_text(text)

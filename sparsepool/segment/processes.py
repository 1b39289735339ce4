"""This process: its device, and its place among those that torchrun started."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from .failures import EXPECTED
from .settings import Hardware

T = TypeVar("T")
# A process with large scans may finish hours after the others. If one fails, torchrun ends them all.
_PATIENCE = timedelta(days=7)


class Process(NamedTuple):
    device: torch.device
    dtype: torch.dtype  # of the convolutions
    rank: int = 0
    world: int = 1
    on_machine: int = 1  # processes that share this machine's cores and memory

    @property
    def cores(self) -> int:
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return max(1, usable // self.on_machine)

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.world]

    def sum(self, values: np.ndarray) -> np.ndarray:
        if self.world == 1:
            return values
        total = torch.tensor(values, device=self.device)
        dist.all_reduce(total)
        return total.cpu().numpy()

    def from_first(self, compute: Callable[[], T]) -> T:
        """The first process's result, or its refusal, for all. Other machines may not see its files."""
        if self.world == 1:
            return compute()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [compute()]
            except EXPECTED as error:
                outcome = [error]
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text, flush=True)


@contextmanager
def joined(hardware: Hardware) -> Iterator[Process]:
    """The processes stay joined for the next call, and may have been joined by the user's own program."""
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device, dtype = choose_device(hardware)
    if world > 1 and not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    with torch.cuda.device(device if device.type == "cuda" else -1):
        yield Process(device, dtype, rank, world, _on_machine())
    if world > 1 and device.type != "cuda":
        # Gloo's threads need the GIL to let go of the last tensors, and torch 2.4 joins them holding it.
        dist.barrier()


def choose_device(hardware: Hardware) -> tuple[torch.device, torch.dtype]:
    device = _device(hardware.device or ("cuda" if torch.cuda.is_available() else "cpu"), _on_machine())
    dtype = torch.float32
    if device.type == "cuda":
        dtype = torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    return device, getattr(torch, hardware.precision) if hardware.precision else dtype


def _on_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _device(name: str, on_machine: int) -> torch.device:
    gpus = torch.cuda.device_count()
    if name == "cuda" and gpus:
        if gpus < on_machine:
            raise ValueError(f"{on_machine} processes need a GPU each, but there are {gpus}. See --device")
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    usable = ["cpu", *(f"cuda:{index}" for index in range(gpus) if on_machine == 1)]
    if name not in usable:
        raise ValueError(f"--device must be {' or '.join(usable + ['cuda'][:gpus])} here, got {name!r}")
    return torch.device(name)


def progress(title: str, total: int, unit: str, *, done: int = 0, leave: bool = False) -> Any:
    """A bar from the first process alone. It appears after a second, so quick work and errors stand alone."""
    from tqdm import tqdm

    first = os.environ.get("RANK", "0") == "0"
    bar = tqdm(desc=title, total=total, unit=unit, initial=done, leave=leave, delay=1, disable=not first)
    if first and not bar.fp.isatty():
        bar.mininterval = 10  # seconds between lines of a log
    return bar

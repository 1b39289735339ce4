"""A second stream in a graph. On a small scan one kernel leaves much of the GPU idle, and a branch costs the
host nothing."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")


@functools.cache
def _stream(gpu: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(gpu)


class Branch:
    """It starts from the graph's first node. Outside a capture, work is done in its turn."""

    def __init__(self, device: torch.device) -> None:
        self._side: torch.cuda.Stream | None = None
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            self._side = _stream(device.index)
            self._side.wait_stream(torch.cuda.current_stream(device))

    def ahead(self, work: Callable[..., T], *args: Any) -> T:
        """For work that reads nothing which the graph writes. Its result must last as long as the branch."""
        result = self._run(work, args)
        self.join()
        return result

    def beside(self, work: Callable[..., T], *args: Any) -> T:
        """For work that runs beside all that comes before the next `join`. It keeps its arguments."""
        if self._side is not None:
            self._side.wait_stream(torch.cuda.current_stream(self._side.device))
            self._held = args
        return self._run(work, args)

    def join(self) -> None:
        if self._side is not None:
            torch.cuda.current_stream(self._side.device).wait_stream(self._side)
            self._held = ()

    def _run(self, work: Callable[..., T], args: tuple) -> T:
        if self._side is None:
            return work(*args)
        with torch.cuda.stream(self._side):
            return work(*args)

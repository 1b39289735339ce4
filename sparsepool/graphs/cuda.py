"""Capturing CUDA graphs into one pool of memory."""

import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sparsepool.kernels.streams import current_stream


@functools.cache
def _capture_stream(gpu: int) -> torch.cuda.Stream:
    """One for all modules, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(gpu)


class CudaGraphs:
    """The graphs of one module. Each may overwrite the others' results, so those are copied at once."""

    def __init__(self, device: torch.device) -> None:
        self._gpu: int = device.index
        self._alive: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._last_stream = current_stream(self._gpu)

    @staticmethod
    def are_in_use() -> bool:
        """Whether the caller captures a graph of its own."""
        return torch.cuda.is_current_stream_capturing()

    def follow_last_call(self) -> None:
        """Calls share their buffers, whichever streams they come on."""
        if (stream := current_stream(self._gpu)) is not self._last_stream:
            stream.wait_stream(self._last_stream)
            self._last_stream = stream

    def read_later(self, counts: torch.Tensor) -> Callable[[], list[int]]:
        """A function that gives the values, and waits for nothing that is queued after this."""
        copy = counts.to("cpu", non_blocking=True)
        copied = current_stream(self._gpu).record_event()

        def read() -> list[int]:
            copied.synchronize()
            return copy.tolist()

        return read

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """On the capture's stream, for which cuBLAS then gets ready."""
        stream = _capture_stream(self._gpu)
        stream.wait_stream(current_stream(self._gpu))
        try:
            with torch.cuda.device(self._gpu), torch.cuda.stream(stream):
                yield
        finally:
            stream.synchronize()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """A function that replays `work`. Until that is called, nothing has run."""
        # Torch 2.13 frees the stream's cuBLAS workspace whenever a graph of it ends, though others use it. So
        # one ends now, and the workspace that we then get lies in our own pool.
        self._captured(lambda: torch.zeros(1, device=self._gpu), None)
        # A pool ends with its last graph, and its handle must not be used again.
        graph = self._captured(work, next((graph.pool() for graph in self._alive), None))
        self._alive.add(graph)
        return graph.replay

    def _captured(self, work: Callable[[], Any], pool: Any) -> torch.cuda.CUDAGraph:
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # Collecting another graph would break the capture.
        try:
            # In this mode other threads may go on, such as the one that pins a DataLoader's batches.
            with (
                torch.cuda.device(self._gpu),
                torch.cuda.graph(graph, pool, _capture_stream(self._gpu), "thread_local"),
            ):
                work()
        finally:
            if collects:
                gc.enable()
        return graph

"""A cache of device results that is safe to read from any CUDA stream."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparsepool.kernels.streams import current_handle, current_stream

T = TypeVar("T")

_NO_STREAM = -1


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and value.is_cuda:
        yield value
    elif isinstance(value, tuple):
        for part in value:
            yield from _tensors_in(part)


class Cache:
    """Holds tensors, or nested tuples with tensors in them, on the device of `anchor`."""

    __slots__ = ("_entries", "_gpu")

    def __init__(self, anchor: Tensor) -> None:
        self._gpu = anchor.get_device() if anchor.is_cuda else None
        # Each value, and the stream that built it: its handle, and as an object.
        self._entries: dict[Hashable, tuple[Any, int | None, Any]] = {}

    def get(self, key: Hashable, build: Callable[..., T], *args: Any) -> T:
        """The value under `key`, which is `build(*args)` the first time."""
        gpu = self._gpu
        handle = None if gpu is None else current_handle(gpu)
        if (entry := self._entries.get(key)) is not None:
            value, home, builder = entry
            if home == handle:
                return value
            # What was built during a graph's capture holds nothing until the graph runs, so only that graph
            # may use it. The capture began by waiting for everything else.
            if torch.cuda.is_current_stream_capturing():
                return value
            if builder is not None:
                stream = current_stream(builder.device_index)
                stream.wait_stream(builder)
                for tensor in _tensors_in(value):
                    tensor.record_stream(stream)
                return value
        value = build(*args)
        if gpu is None:
            self._entries[key] = (value, None, None)
        elif torch.cuda.is_current_stream_capturing():
            self._entries[key] = (value, _NO_STREAM, None)
        else:
            self._entries[key] = (value, handle, current_stream(gpu))
        return value

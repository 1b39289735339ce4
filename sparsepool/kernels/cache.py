"""A cache of device results that is safe to read from any CUDA stream."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparsepool.kernels.streams import current_stream

T = TypeVar("T")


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
        self._entries: dict[Hashable, tuple[Any, Any, bool]] = {}

    def get(self, key: Hashable, build: Callable[..., T], *args: Any) -> T:
        """The value under `key`, which is `build(*args)` the first time."""
        gpu = self._gpu
        stream = None if gpu is None else current_stream(gpu)
        if (entry := self._entries.get(key)) is not None:
            value, builder, captured = entry
            if stream is None or (builder is stream and not captured):
                return value
            # What was built during a graph's capture holds nothing until the graph runs, so only that graph
            # may use it. The capture began by waiting for everything else.
            if torch.cuda.is_current_stream_capturing():
                return value
            if not captured:
                stream.wait_stream(builder)
                for tensor in _tensors_in(value):
                    tensor.record_stream(stream)
                return value
        value = build(*args)
        self._entries[key] = (value, stream, gpu is not None and torch.cuda.is_current_stream_capturing())
        return value

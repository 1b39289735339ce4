"""What has been built from a list of sites, kept so that every layer on them shares it."""

import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparsepool.kernels.backends import capture_id
from sparsepool.kernels.internals import current_stream_handle
from sparsepool.kernels.streams import current_stream

T = TypeVar("T")


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and value.is_cuda:
        yield value
    elif isinstance(value, tuple):
        for part in value:
            yield from _tensors_in(part)


class Cache:
    """Holds tensors, or nested tuples with tensors in them, safe to read from any stream and in any mode."""

    __slots__ = ("__weakref__", "_entries", "_gpu", "_shared")

    def __init__(self, gpu: int | None) -> None:
        self._gpu = gpu
        # Each value, and who built it: a stream's handle and that stream, or -1 and a capture's number.
        self._entries: dict[Hashable, tuple[Any, int | None, Any]] = {}
        self._shared: weakref.WeakKeyDictionary[Cache, Cache] | None = None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def shared_with(self, other: Any) -> "Cache":
        """For what belongs to two lists of sites. It goes as soon as either does."""
        if self._shared is None:
            self._shared = weakref.WeakKeyDictionary()
        return self._shared.get(other) or self._shared.setdefault(other, Cache(self._gpu))

    def get(self, key: Hashable, build: Callable[..., T], *args: Any) -> T:
        """The value under `key`, which is `build(*args)` the first time."""
        gpu = self._gpu
        handle = None if gpu is None else current_stream_handle(gpu)
        entry = self._entries.get(key)
        if entry is not None and (entry[1] == handle or self._make_ready(*entry)):
            return entry[0]
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # Or backward could not save it.
                value = build(*args)
        else:
            value = build(*args)
        if gpu is None:
            self._entries[key] = value, None, None
        elif handle and torch.cuda.is_current_stream_capturing():  # The default stream cannot be.
            self._entries[key] = value, -1, capture_id(gpu)
        else:
            self._entries[key] = value, handle, current_stream(gpu)
        return value

    def _make_ready(self, value: Any, handle: int | None, builder: Any) -> bool:
        """Whether the current stream can use what another built."""
        assert self._gpu is not None
        capturing = torch.cuda.is_current_stream_capturing()
        if handle == -1:  # It holds nothing until its graph runs, so only that graph may use it.
            return capturing and builder == capture_id(self._gpu)
        if not capturing:  # A capture begins by waiting for everything else.
            stream = current_stream(self._gpu)
            stream.wait_stream(builder)
            for tensor in _tensors_in(value):
                tensor.record_stream(stream)
        return True


class TraceCache:
    """The same for a traced program, whose tables are nodes of its graph."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, Any] = {}
        self._shared: list[tuple[TraceCache, TraceCache]] = []

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def shared_with(self, other: Any) -> "TraceCache":
        for partner, cache in self._shared:
            if partner is other:
                return cache
        self._shared.append((other, TraceCache()))
        return self._shared[-1][1]

    def get(self, key: Hashable, build: Callable[..., T], *args: Any) -> T:
        if key not in self._entries:
            self._entries[key] = build(*args)
        return self._entries[key]

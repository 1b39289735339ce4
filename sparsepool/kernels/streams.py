"""A side stream for work that ends in a host read, which would otherwise drain all that is queued."""

import functools
import weakref
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from sparsepool.kernels.internals import current_gpu, current_stream_handle, dispatch_modes

_streams: dict[tuple[int, int], torch.cuda.Stream] = {}
# The last coordinates that operators made, each with the event after which they are written, or None if they
# are. A network goes on from the newest, and for any others it merely waits.
_written: deque[tuple[weakref.ref[Tensor], torch.cuda.Event | None]] = deque(maxlen=32)


def current_stream(gpu: int) -> torch.cuda.Stream:
    key = gpu, current_stream_handle(gpu)
    if (stream := _streams.get(key)) is None:
        stream = _streams[key] = torch.cuda.current_stream(gpu)
    return stream


@functools.cache
def _side_stream(gpu: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(gpu, priority=-1)


def note_written(coords: Tensor, *, finished: bool) -> None:
    """Nothing after this point writes `coords`. A host read shows that the writing has `finished`."""
    if coords.is_cuda:
        event = None if finished else current_stream(coords.get_device()).record_event()
        _written.appendleft((weakref.ref(coords), event))


def overtake(work: Callable[[], Tensor], coords: Tensor) -> Tensor:
    """Do work that reads only `coords` ahead of the queued layers, if it is known when they are written."""
    gpu = coords.get_device()
    # Setting a stream would set the device, and not every torch can hand a stream to a dispatch mode.
    if not coords.is_cuda or gpu != current_gpu() or dispatch_modes():
        return work()
    stream, side = current_stream(gpu), _side_stream(gpu)
    events = [] if stream.query() else [event for known, event in [*_written] if known() is coords]
    if not events:
        return work()
    if events[0] is not None:
        side.wait_event(events[0])
    torch.cuda.set_stream(side)
    try:
        result = work()
    finally:
        torch.cuda.set_stream(stream)
    if result.is_cuda:
        result.record_stream(stream)
    return result

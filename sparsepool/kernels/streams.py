"""CUDA streams, at little cost to the host."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

# The public torch.cuda.current_stream takes longer than a launch. A torch for the CPU has neither of these.
current_handle: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", int)
current_gpu: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", int)

_known: dict[tuple[int, int], torch.cuda.Stream] = {}


def current_stream(gpu: int) -> torch.cuda.Stream:
    key = gpu, current_handle(gpu)
    if (stream := _known.get(key)) is None:
        stream = _known[key] = torch.cuda.current_stream(gpu)
    return stream


@functools.cache
def _urgent_stream(gpu: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(gpu, priority=-1)


def aside(work: Callable[[], Tensor], gpu: int) -> Tensor:
    """Do work that ends in a host read ahead of all that is queued, which the read would otherwise drain."""
    if gpu != current_gpu():  # Setting a stream would set the device.
        return work()
    stream = current_stream(gpu)
    torch.cuda.set_stream(_urgent_stream(gpu))
    try:
        result = work()
    finally:
        torch.cuda.set_stream(stream)
    result.record_stream(stream)
    return result

"""Room for a kernel's results."""

from collections.abc import Callable

import torch
from torch import Tensor

Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]

# What torch's compiler allocates with. It skips the dispatcher, which takes longer than the allocation.
_on_current_gpu: Allocator | None = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


def allocator(device: torch.device, is_current_gpu: bool) -> Allocator:
    """A function of shape, strides and type that gives an uninitialised tensor."""
    if is_current_gpu and _on_current_gpu:
        return _on_current_gpu
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)

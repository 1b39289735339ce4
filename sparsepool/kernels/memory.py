"""Room for a kernel's results."""

from typing import Any

import torch
from torch import Tensor

# What torch's compiler allocates with. It skips the dispatcher, which takes longer than the allocation.
_on_current_gpu: Any = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
_current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)


def empty(like: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Uninitialised, on the device of `like`."""
    if like.is_cuda and _on_current_gpu and like.get_device() == _current_gpu():
        return _on_current_gpu(shape, strides, dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=like.device)

"""The precision of work in plain torch, which follows that of the kernels."""

import torch
from torch import Tensor


def sum_type(x: Tensor) -> torch.dtype:
    """The type that sums of `x` are kept in."""
    return torch.promote_types(x.dtype, torch.float32)


def widened(x: Tensor) -> Tensor:
    return x.to(sum_type(x))

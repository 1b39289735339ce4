"""The precision of work in plain torch, which follows that of the kernels."""

import torch
from torch import Tensor


def widened(x: Tensor) -> Tensor:
    """`x` in the type that sums are kept in."""
    return x.to(torch.promote_types(x.dtype, torch.float32))

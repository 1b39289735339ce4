"""Depthwise convolution on contiguous rows: the kernels of csrc/interface/depthwise.h, and their twins.

A weight is `[channels, *kernel, 1]`, of any floating type, and is rounded to the features' type.
"""

import torch
from torch import Tensor

from sparsepool.kernels.backends import run, serves
from sparsepool.kernels.batch_norm import widened
from sparsepool.kernels.conv import Links
from sparsepool.kernels.tables import Table

_PIECE = 1024  # kDepthwisePiece in csrc/interface/depthwise.h
_MOST_PARTIALS = 2**23


def _fresh(values: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous copy, which the allocator has aligned."""
    return values.to(dtype, copy=True, memory_format=torch.contiguous_format)


def depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, links: Links, transposed: bool) -> Tensor:
    """The convolution or, run the other way over the same links, its input gradient."""
    channels, flip = x.shape[1], transposed and links.symmetric
    table = links.table(transposed and not flip)
    by_offset = weight.reshape(channels, -1).T
    by_offset = _fresh(by_offset.flip(0) if flip else by_offset, x.dtype)
    if not serves(x):
        sums = widened(x.new_zeros((table.slots, channels)))
        for factors, (inputs, outputs) in zip(widened(by_offset), table.links(x.device), strict=True):
            sums[outputs] += x[inputs] * factors
        return (sums if bias is None else sums + bias).to(x.dtype)
    out = x.new_empty((table.slots, channels))
    bias = None if bias is None else _fresh(bias, torch.float32)
    run("depthwise", x, x.dtype, channels, table, by_offset, bias, out)
    return out


def weight_gradient(x: Tensor, grad: Tensor, weight: Tensor, table: Table) -> Tensor:
    channels = x.shape[1]
    if not serves(x):
        pairs = table.links(x.device)
        sums = torch.stack([(widened(grad[outputs]) * x[inputs]).sum(0) for inputs, outputs in pairs])
    else:
        parts = min(-(-table.slots // _PIECE), -(-_MOST_PARTIALS // weight.numel()))
        partials = x.new_empty((parts, table.offsets, channels), dtype=torch.float32)
        run("depthwise_weight_grad", x, grad, x.dtype, channels, table, parts, partials)
        sums = partials.sum(0)
    return _fresh(sums.T, weight.dtype).view(weight.shape)

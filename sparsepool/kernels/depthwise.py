"""Depthwise convolution on contiguous rows: the kernels of csrc/interface/depthwise.h, and their twins.

A weight is contiguous `[channels, *kernel, 1]`, of any floating type, and is rounded to the features' type.
"""

import torch
from torch import Tensor

from sparsepool.kernels.backends import kernels_on, serves
from sparsepool.kernels.conv import Links
from sparsepool.kernels.precision import widened
from sparsepool.kernels.tables import Table

_PIECE = 1024  # kDepthwisePiece in csrc/interface/depthwise.h
_MOST_PARTIALS = 2**23


def depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, links: Links, transposed: bool) -> Tensor:
    """The convolution or, run the other way over the same links, its input gradient."""
    channels, flip = x.shape[1], transposed and links.symmetric
    table = links.table(transposed and not flip)
    if not serves(x):
        by_offset = widened(weight.reshape(channels, -1).T.to(x.dtype))
        sums = widened(x.new_zeros((table.slots, channels)))
        links_by_offset = zip(by_offset.flip(0) if flip else by_offset, table.links(x.device), strict=True)
        for factors, (inputs, outputs) in links_by_offset:
            sums[outputs] += x[inputs] * factors
        return (sums if bias is None else sums + bias).to(x.dtype)
    kernels = kernels_on(x)
    out = kernels.empty((table.slots, channels), (channels, 1), x.dtype)
    kernels.depthwise(x, x.dtype, channels, table, weight, flip, bias, out)
    return out


def weight_gradient(x: Tensor, grad: Tensor, weight: Tensor, table: Table) -> Tensor:
    channels = x.shape[1]
    if not serves(x):
        pairs = table.links(x.device)
        sums = torch.stack([(widened(grad[outputs]) * x[inputs]).sum(0) for inputs, outputs in pairs])
    else:
        parts = min(-(-table.slots // _PIECE), -(-_MOST_PARTIALS // weight.numel()))
        partials = x.new_empty((parts, table.offsets, channels), dtype=torch.float32)
        kernels_on(x).depthwise_weight_grad(x, grad, x.dtype, channels, table, parts, partials)
        sums = partials.sum(0)
    return weight.new_empty(weight.shape).copy_(sums.T.view(weight.shape))

"""Depthwise convolution on contiguous rows: the kernels of csrc/interface/depthwise.h, and their twins.

A weight is contiguous `[channels, *kernel, 1]`, of any floating type, and is rounded to the features' type.
"""

import torch
from torch import Tensor

from sparsepool.kernels.backends import kernels_on, serves
from sparsepool.kernels.conv import Links
from sparsepool.kernels.precision import widened
from sparsepool.kernels.tables import Table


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
    if not serves(x):
        pairs = table.links(x.device)
        sums = [(widened(grad[outputs]) * x[inputs]).sum(0) for inputs, outputs in pairs]
        return torch.stack(sums, dim=1).view(weight.shape).to(weight.dtype)
    result = weight.new_empty(weight.shape)
    kernels_on(x).depthwise_weight_grad(x, grad, x.dtype, x.shape[1], table, result)
    return result

"""Changing which sites are active: dropping some, and joining two tensors' sites."""

import torch
from torch import Tensor

from sparsepool.checks import check_device, check_floats, check_tensor
from sparsepool.kernels.active_pooling import pool_groups
from sparsepool.kernels.sites import true_places
from sparsepool.kernels.tracing import differ, uses_sites
from sparsepool.rules.sites import Sites
from sparsepool.tensor import SparseTensor, check_sparse, on_sites


@uses_sites
def prune(x: SparseTensor, keep: Tensor) -> SparseTensor:
    """The rows of `x` where `keep`, bool `[N]`, is true, in their order. Counting them is a host read."""
    check_sparse("x", x)
    if check_tensor("keep", keep).dtype != torch.bool:
        raise TypeError(f"keep is {keep.dtype}; expected a bool tensor.")
    if differ(keep.shape, x.features.shape[:1]):
        raise ValueError(f"keep is {list(keep.shape)}; expected [{len(x.features)}], one for each row of x.")
    check_device("keep", keep, "x", x.features)
    rows = true_places(keep)[:, 0]
    sites = x._sites.on(x._sites.coords.index_select(0, rows))
    return on_sites(x.features.index_select(0, rows), sites, x._steps)


@uses_sites
def union(x: SparseTensor, y: SparseTensor) -> SparseTensor:
    """`x + y` on every site that is active in either, sorted. They must be on the same grid."""
    for name, operand in ("x", x), ("y", y):
        check_sparse(name, operand)
        check_floats(name, operand.features)
    check_device("y", y.features, "x", x.features)
    mine, theirs = ((part._sites.dims, part.features.shape[1], part.spatial_shape) for part in (x, y))
    if mine != theirs:
        raise ValueError(f"y has (axes, channels, spatial_shape) {theirs}; expected {mine}, as x has.")

    coords, samples = torch.cat([x._sites.coords, y._sites.coords]), max(x.batch_size, y.batch_size)
    sites, groups = Sites(coords, x.spatial_shape, samples, may_repeat=True).distinct()
    return on_sites(pool_groups(torch.cat([x.features, y.features]), groups, "sum").out, sites, x._steps)

"""Changing which sites are active: dropping some, and joining two tensors' sites."""

import torch
from torch import Tensor

from sparsepool.checks import check_device, check_floats, check_tensor
from sparsepool.functional.active_pooling import pool_groups
from sparsepool.kernels.eager import eager
from sparsepool.kernels.tables import Box
from sparsepool.rules.geometry import check_box
from sparsepool.rules.pooling import distinct_sites
from sparsepool.rules.site_list import SiteList, check_coords
from sparsepool.rules.sites import Sites
from sparsepool.tensor import SparseTensor, check_sparse, on_sites


@eager
def prune(x: SparseTensor, keep: Tensor) -> SparseTensor:
    """The rows of `x` where `keep`, bool `[N]`, is true, in their order. Counting them is a host read."""
    check_sparse("x", x)
    if check_tensor("keep", keep).dtype != torch.bool:
        raise TypeError(f"keep is {keep.dtype}; expected a bool tensor.")
    if keep.shape != x.coords.shape[:1]:
        raise ValueError(f"keep is {list(keep.shape)}; expected [{len(x.coords)}], one for each row of x.")
    check_device("keep", keep, "x", x.features)
    rows = keep.nonzero()[:, 0]
    sites = Sites(x._sites.list.moved(x.coords.index_select(0, rows)), x.spatial_shape, x.batch_size)
    return on_sites(x.features.index_select(0, rows), sites, x._steps)


@eager
def union(x: SparseTensor, y: SparseTensor) -> SparseTensor:
    """`x + y` on every site that is active in either, sorted. They must be on the same grid."""
    for name, operand in ("x", x), ("y", y):
        check_sparse(name, operand)
        check_floats(name, operand.features)
    check_device("y", y.features, "x", x.features)
    mine, theirs = ((part._sites.dims, part.features.shape[1], part.spatial_shape) for part in (x, y))
    if mine != theirs:
        raise ValueError(f"y has (axes, channels, spatial_shape) {theirs}; expected {mine}, as x has.")

    boxes = [part._sites.list.box() for part in (x, y) if len(part.coords)]
    box = Box.joined(boxes[0], boxes[-1]) if boxes else None
    if box:
        check_box("the coords of x and y", box)
    coords = torch.cat([x.coords, y.coords])
    check_coords(coords)
    both = Sites(SiteList(coords, box=box), x.spatial_shape, max(x.batch_size, y.batch_size))
    sites, groups = distinct_sites(both)
    return on_sites(pool_groups(torch.cat([x.features, y.features]), groups, "sum"), sites, x._steps)

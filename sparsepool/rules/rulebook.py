"""Convolution tables for users to read, derived from the kernels' own."""

import functools
from collections.abc import Sequence
from typing import Generic, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from sparsepool.kernels import rules_numpy
from sparsepool.kernels.eager import eager
from sparsepool.rules.arrays import as_tensor
from sparsepool.rules.geometry import Sizes, strided_geometry, submanifold_geometry
from sparsepool.rules.links import Links
from sparsepool.rules.sites import Sites, make_sites

Array = TypeVar("Array", np.ndarray, Tensor)


class Rulebook(Generic[Array]):
    """Which input row meets which output row under each of K offsets, the last axis running fastest.

    Made by `submanifold` and `convolution`. It holds NumPy arrays or tensors, whichever came in.
    """

    def __init__(self, links: Links, like: Array) -> None:
        self._links = links
        self._numpy = isinstance(like, np.ndarray)

    def _export(self, tensor: Tensor) -> Array:
        return cast(Array, tensor.numpy() if self._numpy else tensor)

    @functools.cached_property
    def out_coords(self) -> Array:
        """int32 [N_out, 1 + D]"""
        return self._export(self._links.coarse.coords.clone())

    def _neighbors(self) -> Tensor:
        table = self._links.fresh_table()
        assert table.neighbors is not None
        by_slot = table.neighbors[:, : table.slots]
        return by_slot.contiguous() if table.rows is None else by_slot[:, table.rows.argsort()]

    @functools.cached_property
    def neighbors(self) -> Array:
        """int32 [K, N_out]: the input row under each offset, or -1."""
        return self._export(self._neighbors())

    def pairs(self) -> list[Array]:
        """For each offset, int32 [n, 2]: (input row, output row), by output row."""
        neighbors = self._neighbors()
        active = neighbors >= 0
        pairs = torch.stack([neighbors[active], active.nonzero()[:, 1].int()], dim=1)
        return [self._export(part) for part in pairs.split(active.sum(1).tolist())]


def _sites(coords: np.ndarray | Tensor, spatial_shape: Sequence[int] | None = None) -> Sites:
    if not isinstance(coords, np.ndarray):
        return make_sites(coords, spatial_shape)
    return make_sites(as_tensor("coords", coords), spatial_shape, builder=rules_numpy)


@eager
def submanifold(coords: Array, kernel_size: Sizes, dilation: Sizes = 1) -> Rulebook[Array]:
    """The rulebook of a convolution whose output sites are its input sites, row for row."""
    sites = _sites(coords)
    return Rulebook(sites.links(sites, submanifold_geometry(sites.dims, kernel_size, dilation)), coords)


@eager
def convolution(
    coords: Array,
    kernel_size: Sizes,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    spatial_shape: Sequence[int] | None = None,
) -> Rulebook[Array]:
    """The rulebook of a convolution onto every site whose window holds an active one, sorted."""
    sites = _sites(coords, spatial_shape)
    geometry = strided_geometry(sites.dims, kernel_size, stride, padding, dilation)
    return Rulebook(sites.reached(geometry).links(sites, geometry), coords)

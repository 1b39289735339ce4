"""Convolution tables for users to read, derived from the kernels' own."""

from collections.abc import Sequence
from typing import Generic, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from sparsepool.kernels.conv import Wanted
from sparsepool.kernels.search import reading_of
from sparsepool.kernels.tables import Geometry
from sparsepool.kernels.tracing import uses_sites
from sparsepool.rules import in_numpy
from sparsepool.rules.arrays import as_tensor
from sparsepool.rules.geometry import Sizes, strided_geometry, submanifold_geometry
from sparsepool.rules.links import plan
from sparsepool.rules.sites import Sites, make_sites

Array = TypeVar("Array", np.ndarray, Tensor)


class Rulebook(Generic[Array]):
    """Which input row meets which output row under each of K offsets, the last axis running fastest.

    Made by `submanifold` and `convolution`. It holds NumPy arrays or tensors, whichever came in.
    """

    def __init__(self, inputs: Sites, outputs: Sites, geometry: Geometry, like: Array) -> None:
        self._ends, self._geometry, self._numpy = (inputs, outputs), geometry, isinstance(like, np.ndarray)
        self._parts: dict[str, Tensor] = {}

    def _export(self, tensor: Tensor) -> Array:
        return cast(Array, tensor.numpy() if self._numpy else tensor)

    @property
    def out_coords(self) -> Array:
        """int32 [N_out, 1 + D]"""
        if "out_coords" not in self._parts:
            self._parts["out_coords"] = self._ends[1].coords.clone()
        return self._export(self._parts["out_coords"])

    def _neighbors(self) -> Tensor:
        if self._numpy and len(self._ends[0].coords):
            inputs, outputs = (sites.coords.numpy().astype(np.int64) for sites in self._ends)
            return torch.from_numpy(in_numpy.neighbors(outputs, inputs, self._geometry))
        links = plan(*self._ends, self._geometry, False, Wanted("plain")).links
        return reading_of(links).by_row(links.inputs.coords.device).int()

    @property
    def neighbors(self) -> Array:
        """int32 [K, N_out]: the input row under each offset, or -1."""
        if "neighbors" not in self._parts:
            self._parts["neighbors"] = self._neighbors()
        return self._export(self._parts["neighbors"])

    def pairs(self) -> list[Array]:
        """For each offset, int32 [n, 2]: (input row, output row), by output row."""
        neighbors = self._neighbors()
        active = neighbors >= 0
        pairs = torch.stack([neighbors[active], active.nonzero()[:, 1].int()], dim=1)
        return [self._export(part) for part in pairs.split(active.sum(1).tolist())]


def _sites(coords: np.ndarray | Tensor, spatial_shape: Sequence[int] | None = None) -> Sites:
    return make_sites(
        as_tensor("coords", coords) if isinstance(coords, np.ndarray) else coords, spatial_shape
    )


@uses_sites
def submanifold(coords: Array, kernel_size: Sizes, dilation: Sizes = 1) -> Rulebook[Array]:
    """The rulebook of a convolution whose output sites are its input sites, row for row."""
    sites = _sites(coords)
    return Rulebook(sites, sites, submanifold_geometry(sites.dims, kernel_size, dilation), coords)


@uses_sites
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
    return Rulebook(sites, sites.reached(geometry), geometry, coords)

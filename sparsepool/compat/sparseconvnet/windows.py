"""SparseConvNet's convolutions and pools. A weight is `[offsets, groups, in / groups, out / groups]`."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from sparsepool.checks import check_floats, check_groups, check_integer
from sparsepool.compat.sparseconvnet._counters import count
from sparsepool.compat.sparseconvnet.tensor import SparseConvNetTensor, _axes, _checked
from sparsepool.compat.sparseconvnet.utils import toLongTensor
from sparsepool.functional.conv import convolve
from sparsepool.functional.pooling import pool
from sparsepool.functional.routes import Route
from sparsepool.rules.geometry import output_shape, strided_geometry


class _Window(nn.Module):
    _direction = "down"  # Or "up", or "level" for a layer that keeps its sites.

    def __init__(self, dimension: int, size: Any, stride: Any) -> None:
        super().__init__()
        self.dimension = dimension
        size, stride = _axes(toLongTensor(dimension, size)), _axes(toLongTensor(dimension, stride))
        padding = [cells // 2 for cells in size] if self._direction == "level" else 0
        self._geometry = strided_geometry(dimension, size, stride, padding, 1)

    _size = property(lambda self: torch.tensor(self._geometry.size, device="cpu"))
    _stride = property(lambda self: torch.tensor(self._geometry.stride, device="cpu"))

    def forward(self, input: SparseConvNetTensor) -> SparseConvNetTensor:
        x, metadata, geometry = _checked(input, self.dimension), input.metadata, self._geometry
        features, sites = check_floats("features", x.features), x._sites
        if self._direction == "level":
            return input._like(self._along(features, Route(sites, sites, geometry)))
        if self._direction == "down":
            route = metadata._down(sites, geometry)
        else:
            size = output_shape(_axes(sites.spatial_shape), geometry, (0,) * self.dimension)
            route = Route(sites, metadata._sites(size), geometry, True)
        spatial_size = torch.tensor(route.outputs.spatial_shape, device="cpu")
        return SparseConvNetTensor(self._along(features, route), metadata, spatial_size)

    def _along(self, features: Tensor, route: Route) -> Tensor:
        raise NotImplementedError

    def input_spatial_size(self, out_size: Tensor) -> Tensor:
        """The spatial size of the input that gives an output of `out_size`."""
        if self._direction == "up":
            return (out_size - self._size) // self._stride + 1
        return out_size if self._direction == "level" else (out_size - 1) * self._stride + self._size

    def extra_repr(self) -> str:
        return f"size={self._geometry.size}, stride={self._geometry.stride}"


class _Convolution(_Window):
    filter_size, filter_stride = _Window._size, _Window._stride

    def __init__(
        self,
        dimension: int,
        nIn: int,
        nOut: int,
        filter_size: Any,
        filter_stride: Any,
        bias: bool,
        groups: int = 1,
    ) -> None:
        super().__init__(dimension, filter_size, filter_stride)
        self.nIn, self.nOut, self.groups = check_groups(nIn, nOut, groups)
        self.filter_volume = self._geometry.offsets
        weight = torch.empty(self.filter_volume, groups, nIn // groups, nOut // groups)
        self.weight = nn.Parameter(weight.normal_(0, math.sqrt(2 * groups / (nIn * self.filter_volume))))
        if bias:  # Programs ask `hasattr`.
            self.bias = nn.Parameter(torch.zeros(nOut))

    def _along(self, features: Tensor, route: Route) -> Tensor:
        if features.shape[1] != self.nIn:
            raise ValueError(f"input has {features.shape[1]} channels; expected {self.nIn}.")
        shape = self.nOut, *route.geometry.size, self.nIn // self.groups
        weight = self.weight.permute(1, 3, 0, 2).reshape(shape)
        out = convolve(features, weight, route, bias=getattr(self, "bias", None), groups=self.groups)
        count(out, self.nIn * self.nOut // self.groups, route)
        return out

    def extra_repr(self) -> str:
        return f"{self.nIn}, {self.nOut}, {super().extra_repr()}"


class Convolution(_Convolution):
    """On every site reached. It has no padding, and must tile the grid."""


class Deconvolution(_Convolution):
    """Back to the sites of the larger spatial size."""

    _direction = "up"


class SubmanifoldConvolution(_Convolution):
    """On the input's sites. Its window starts `filter_size // 2` cells before each."""

    _direction = "level"

    def __init__(
        self, dimension: int, nIn: int, nOut: int, filter_size: Any, bias: bool, groups: int = 1
    ) -> None:
        super().__init__(dimension, nIn, nOut, filter_size, 1, bias, groups)


class ValidConvolution(SubmanifoldConvolution):
    pass


class _Pooling(_Window):
    pool_size, pool_stride = _Window._size, _Window._stride

    def __init__(self, dimension: int, pool_size: Any, pool_stride: Any, nFeaturesToDrop: int = 0) -> None:
        super().__init__(dimension, pool_size, pool_stride)
        self.nFeaturesToDrop = check_integer("nFeaturesToDrop", nFeaturesToDrop, 0)

    def _pool(self, features: Tensor, route: Route, mode: str) -> Tensor:
        if (dropped := self.nFeaturesToDrop) >= features.shape[1]:
            raise ValueError(f"nFeaturesToDrop is {dropped}, but the input has {features.shape[1]} channels.")
        return pool(features[:, dropped:] if dropped else features, route, mode)


class MaxPooling(_Pooling):
    """It never goes below 0."""

    def _along(self, features: Tensor, route: Route) -> Tensor:
        return self._pool(features, route, "max").clamp(min=0)


class AveragePooling(_Pooling):
    """Inactive sites count, as 0."""

    def _along(self, features: Tensor, route: Route) -> Tensor:
        return self._pool(features, route, "sum") / route.geometry.offsets


class UnPooling(_Pooling):
    """Each site of the larger spatial size sums the sites whose window holds it."""

    _direction = "up"

    def _along(self, features: Tensor, route: Route) -> Tensor:
        return self._pool(features, route, "sum")

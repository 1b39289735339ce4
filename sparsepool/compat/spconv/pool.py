"""spconv's pools. Each row counts, also where several share a site."""

from typing import Any, ClassVar

from torch import Tensor

from sparsepool.checks import check_floats
from sparsepool.compat.spconv._repeats import distinct
from sparsepool.compat.spconv._window import WindowLayer, route_between
from sparsepool.compat.spconv.core import ConvAlgo, SparseConvTensor, checked
from sparsepool.compat.spconv.modules import SparseModule
from sparsepool.functional.active_pooling import active_pooling, pool_groups
from sparsepool.functional.pooling import pool
from sparsepool.functional.routes import Route
from sparsepool.kernels.active_pooling import Groups
from sparsepool.kernels.eager import eager
from sparsepool.kernels.precision import widened
from sparsepool.rules.geometry import Sizes


class _Pool(WindowLayer):
    def __init__(
        self,
        ndim: int,
        kernel_size: Sizes = 3,
        stride: Sizes | None = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        indice_key: Any = None,
        subm: bool = False,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        if subm:
            raise ValueError("subm is True; expected False, since there are no submanifold pools.")
        sizes = (kernel_size, kernel_size if stride is None else stride, padding, dilation)
        super().__init__(ndim, sizes, indice_key, algo, record_voxel_count, name)
        self.subm = False

    @eager
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        x, source = checked(input)
        if x._sites.dims != self.ndim:
            raise ValueError(f"input has {x._sites.dims} axes; expected {self.ndim}.")
        geometry = self._new_geometry(input, self.ndim, (*self.kernel_size,))
        sites, groups = distinct(source.sites) if source.repeats else (source.sites, None)
        route = route_between(sites, sites.reached(geometry), geometry, False)
        pooled = self._pooled(check_floats("features", x.features), groups, route)
        return self._stepped(input, source, route, pooled)

    def _pooled(self, features: Tensor, groups: Groups | None, route: Route) -> Tensor:
        raise NotImplementedError


class SparseMaxPool(_Pool):
    """The greatest of each window's rows and 0. spconv starts from 0, and its checkpoints were trained so."""

    def _pooled(self, features: Tensor, groups: Groups | None, route: Route) -> Tensor:
        features = features if groups is None else pool_groups(features, groups, "max")
        # Unlike relu, this does not save its result, which a later layer may then overwrite.
        return pool(features, route, "max").features.clamp(min=0)


class SparseAvgPool(_Pool):
    """The mean of each window's rows."""

    def _pooled(self, features: Tensor, groups: Groups | None, route: Route) -> Tensor:
        if groups is None:
            return pool(features, route, "mean").features
        sums = pool(pool_groups(widened(features), groups, "sum"), route, "sum").features
        counts = pool(groups.starts.diff()[:, None].to(sums.dtype), route, "sum").features
        return (sums / counts).to(features.dtype)


class _FixedAxes(_Pool):
    _dims: ClassVar[int]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = (kernel_size, stride, padding, dilation)
        super().__init__(self._dims, *sizes, indice_key, False, algo, record_voxel_count, name)


class SparseMaxPool1d(_FixedAxes, SparseMaxPool):
    _dims = 1


class SparseMaxPool2d(_FixedAxes, SparseMaxPool):
    _dims = 2


class SparseMaxPool3d(_FixedAxes, SparseMaxPool):
    _dims = 3


class SparseMaxPool4d(_FixedAxes, SparseMaxPool):
    _dims = 4


class SparseAvgPool1d(_FixedAxes, SparseAvgPool):
    _dims = 1


class SparseAvgPool2d(_FixedAxes, SparseAvgPool):
    _dims = 2


class SparseAvgPool3d(_FixedAxes, SparseAvgPool):
    _dims = 3


class SparseAvgPool4d(_FixedAxes, SparseAvgPool):
    _dims = 4


class SparseGlobalMaxPool(SparseModule):
    """The greatest of each sample's rows, as `[B, C]`. It may be negative, and is 0 for an empty sample."""

    @eager
    def forward(self, input: SparseConvTensor) -> Tensor:
        return active_pooling(checked(input)[0], mode="max")


class SparseGlobalAvgPool(SparseModule):
    """The mean of each sample's rows, as `[B, C]`. It is 0 for an empty sample."""

    @eager
    def forward(self, input: SparseConvTensor) -> Tensor:
        return active_pooling(checked(input)[0], mode="mean")

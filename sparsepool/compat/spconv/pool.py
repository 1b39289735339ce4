"""spconv's pools. Each row counts, also where several share a site."""

from typing import Any, ClassVar

from torch import Tensor

from sparsepool.checks import check_floats
from sparsepool.compat.spconv._window import WindowLayer
from sparsepool.compat.spconv.core import ConvAlgo, SparseConvTensor, checked
from sparsepool.compat.spconv.modules import SparseModule
from sparsepool.functional.active_pooling import active_pooling
from sparsepool.functional.pooling import pool
from sparsepool.functional.routes import Route
from sparsepool.kernels.tracing import uses_sites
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

    @uses_sites
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        x = checked(input)
        if x._sites.dims != self.ndim:
            raise ValueError(f"input has {x._sites.dims} axes; expected {self.ndim}.")
        geometry = self._new_geometry(input, self.ndim, (*self.kernel_size,))
        route = Route(x._sites, x._sites.reached(geometry), geometry)
        return self._stepped(input, route, self._pooled(check_floats("features", x.features), route))

    def _pooled(self, features: Tensor, route: Route) -> Tensor:
        raise NotImplementedError


class SparseMaxPool(_Pool):
    """The greatest of each window's rows and 0. spconv starts from 0, and its checkpoints were trained so."""

    def _pooled(self, features: Tensor, route: Route) -> Tensor:
        # Unlike relu, this does not save its result, which a later layer may then overwrite.
        return pool(features, route, "max").clamp(min=0)


class SparseAvgPool(_Pool):
    """The mean of each window's rows."""

    def _pooled(self, features: Tensor, route: Route) -> Tensor:
        return pool(features, route, "mean")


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

    @uses_sites
    def forward(self, input: SparseConvTensor) -> Tensor:
        return active_pooling(checked(input), mode="max")


class SparseGlobalAvgPool(SparseModule):
    """The mean of each sample's rows, as `[B, C]`. It is 0 for an empty sample."""

    @uses_sites
    def forward(self, input: SparseConvTensor) -> Tensor:
        return active_pooling(checked(input), mode="mean")

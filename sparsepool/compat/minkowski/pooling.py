"""Pools over windows and over whole samples, and the way back from the latter."""

from typing import Any

import torch
from torch import Tensor

from sparsepool.checks import check_floats
from sparsepool.compat.minkowski._rows import Rows, check_rows
from sparsepool.compat.minkowski.network import MinkowskiModuleBase
from sparsepool.compat.minkowski.options import KernelGenerator, PoolingMode, RegionType
from sparsepool.compat.minkowski.tensor import SparseTensor, _key_or_coordinates
from sparsepool.functional.pooling import pool
from sparsepool.kernels.active_pooling import pool_groups, spread_groups
from sparsepool.rules.floor import cell_geometry
from sparsepool.rules.geometry import Sizes

_REDUCTIONS = ("sum", "mean", "max")  # As they take turns in PoolingMode.


class _Pooling(MinkowskiModuleBase):
    """Over a window's active sites, or 0 without any. A kernel equal to the stride covers the site's cell."""

    pooling_mode = PoolingMode.LOCAL_SUM_POOLING
    is_transpose = False

    def __init__(
        self,
        kernel_size: Sizes = -1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
    ) -> None:
        super().__init__()
        kernel = kernel_generator or KernelGenerator(kernel_size, stride, dilation, dimension=dimension)
        if kernel.region_type != RegionType.HYPER_CUBE:
            raise NotImplementedError("a pool over a HYPER_CROSS is not supported; use a HYPER_CUBE.")
        self.kernel_generator, self.dimension = kernel, kernel.dimension

    def forward(self, input: SparseTensor, coordinates: Any = None) -> SparseTensor:
        target, kernel = _key_or_coordinates(input, coordinates), self.kernel_generator
        route, key = input._manager._route(input._key, kernel, self.is_transpose, target)
        if kernel.kernel_size == kernel.kernel_stride:
            route = route._replace(geometry=cell_geometry(route.geometry.stride))
        return input._like(
            pool(check_floats("input", input._F), route, _REDUCTIONS[self.pooling_mode.value]), key
        )

    def extra_repr(self) -> str:
        return repr(self.kernel_generator)


class MinkowskiSumPooling(_Pooling):
    pass


class MinkowskiAvgPooling(_Pooling):
    pooling_mode = PoolingMode.LOCAL_AVG_POOLING


class MinkowskiMaxPooling(_Pooling):
    pooling_mode = PoolingMode.LOCAL_MAX_POOLING


class MinkowskiPoolingTranspose(_Pooling):
    """Each finer site sums the sites whose window holds it."""

    is_transpose = True

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes,
        dilation: Sizes = 1,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        dimension: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, kernel_generator, dimension)
        if kernel_generator is None:
            self.kernel_generator.expand_coordinates = expand_coordinates


class MinkowskiGlobalPooling(MinkowskiModuleBase):
    """Row i of the output is sample i, and 0 if that is empty."""

    pooling_mode = PoolingMode.GLOBAL_AVG_POOLING_PYTORCH_INDEX

    def __init__(self, mode: PoolingMode | None = None) -> None:
        super().__init__()
        self.pooling_mode = PoolingMode(mode or self.pooling_mode)

    def forward(self, input: Rows) -> SparseTensor:
        manager, features = check_rows(input)._manager, check_floats("input", input._F)
        out = pool_groups(
            features, manager._samples(input._key), _REDUCTIONS[self.pooling_mode.value % 3]
        ).out
        return SparseTensor(out, coordinate_map_key=manager._origin(out.device), coordinate_manager=manager)


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    pooling_mode = PoolingMode.GLOBAL_SUM_POOLING_PYTORCH_INDEX


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    pass


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    pooling_mode = PoolingMode.GLOBAL_MAX_POOLING_PYTORCH_INDEX


class MinkowskiBroadcast(MinkowskiModuleBase):
    """Gives each row of `input` its sample's row of `input_glob`."""

    def forward(self, input: SparseTensor, input_glob: SparseTensor) -> SparseTensor:
        check_rows(input)._check_manager(input_glob)
        manager, pooled = input._manager, check_floats("input_glob", input_glob._F)
        if input_glob._key != manager._origin(pooled.device):
            raise ValueError(f"input_glob has {input_glob._key}; expected the output of a global pool.")
        return input._like(self._join(input._F, spread_groups(pooled, manager._samples(input._key))))

    def _join(self, features: Tensor, spread: Tensor) -> Tensor:
        return spread


class MinkowskiBroadcastAddition(MinkowskiBroadcast):
    def _join(self, features: Tensor, spread: Tensor) -> Tensor:
        return features + spread


class MinkowskiBroadcastMultiplication(MinkowskiBroadcast):
    def _join(self, features: Tensor, spread: Tensor) -> Tensor:
        return features * spread


class MinkowskiBroadcastConcatenation(MinkowskiBroadcast):
    def _join(self, features: Tensor, spread: Tensor) -> Tensor:
        return torch.cat([features, spread], dim=1)

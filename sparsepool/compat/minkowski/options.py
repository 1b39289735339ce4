"""MinkowskiEngine's enumerations, and the shape of a kernel."""

import enum
import math
from typing import Any

from sparsepool.checks import check_integer
from sparsepool.kernels.tables import Axes, Geometry
from sparsepool.rules.geometry import MAX_DIMS, Sizes, layer_geometry, strided_geometry


class RegionType(enum.IntEnum):
    HYPER_CUBE = 0
    HYPER_CROSS = 1
    CUSTOM = 2


class SparseTensorQuantizationMode(enum.Enum):
    """What becomes of rows on one site. `RANDOM_SUBSAMPLE` keeps the first."""

    RANDOM_SUBSAMPLE = 0
    UNWEIGHTED_AVERAGE = 1
    UNWEIGHTED_SUM = 2
    NO_QUANTIZATION = 3
    MAX_POOL = 4
    SPLAT_LINEAR_INTERPOLATION = 5


class SparseTensorOperationMode(enum.Enum):
    SEPARATE_COORDINATE_MANAGER = 0
    SHARE_COORDINATE_MANAGER = 1


class PoolingMode(enum.Enum):
    """Only the reduction counts; what follows it in a name has no effect."""

    LOCAL_SUM_POOLING = 0
    LOCAL_AVG_POOLING = 1
    LOCAL_MAX_POOLING = 2
    GLOBAL_SUM_POOLING_DEFAULT = 3
    GLOBAL_AVG_POOLING_DEFAULT = 4
    GLOBAL_MAX_POOLING_DEFAULT = 5
    GLOBAL_SUM_POOLING_KERNEL = 6
    GLOBAL_AVG_POOLING_KERNEL = 7
    GLOBAL_MAX_POOLING_KERNEL = 8
    GLOBAL_SUM_POOLING_PYTORCH_INDEX = 9
    GLOBAL_AVG_POOLING_PYTORCH_INDEX = 10
    GLOBAL_MAX_POOLING_PYTORCH_INDEX = 11


# These are accepted wherever MinkowskiEngine takes them, and ignored.
MinkowskiAlgorithm = enum.Enum("MinkowskiAlgorithm", "DEFAULT MEMORY_EFFICIENT SPEED_OPTIMIZED", start=0)
ConvolutionMode = enum.Enum("ConvolutionMode", "DEFAULT DIRECT_GEMM COPY_GEMM", start=0)
CoordinateMapType = enum.Enum("CoordinateMapType", "CPU CUDA", start=0)
GPUMemoryAllocatorType = enum.Enum("GPUMemoryAllocatorType", "PYTORCH CUDA", start=0)


class KernelGenerator:
    """A kernel's size, stride and dilation along each axis, and whether it is a cube or a cross."""

    def __init__(
        self,
        kernel_size: Sizes = -1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        is_transpose: bool = False,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offsets: Any = None,
        expand_coordinates: bool = False,
        axis_types: Any = None,
        dimension: int | None = -1,
    ) -> None:
        self.dimension = check_integer("dimension", dimension, 1, MAX_DIMS)
        size, stride, _, dilation = strided_geometry(self.dimension, kernel_size, stride, 0, dilation)
        self.kernel_size, self.kernel_stride, self.kernel_dilation = list(size), list(stride), list(dilation)
        self.region_type, self.expand_coordinates = RegionType(region_type), expand_coordinates
        has_offsets = region_offsets is not None and len(region_offsets)
        if region_type == RegionType.CUSTOM or has_offsets or axis_types is not None:
            raise NotImplementedError(
                "RegionType.CUSTOM, region_offsets and axis_types are not supported, as in MinkowskiEngine "
                "0.5; use RegionType.HYPER_CUBE or HYPER_CROSS."
            )
        self.kernel_volume = math.prod(size)
        if region_type == RegionType.HYPER_CROSS:
            if not self.kernel_volume % 2:
                raise ValueError(f"kernel_size is {self.kernel_size}; a HYPER_CROSS needs odd sizes.")
            self.kernel_volume = 1 + sum(size) - len(size)

    def _geometry(self, stride: Axes | None = None) -> Geometry:
        """With its axes reversed, as the manager's sites have them."""
        steps = self.kernel_stride if stride is None else stride
        return layer_geometry(_window, (*self.kernel_size,), (*steps,), (*self.kernel_dilation,))

    def __repr__(self) -> str:
        return (
            f"kernel_size={self.kernel_size}, stride={self.kernel_stride}, dilation={self.kernel_dilation}"
            + ", region_type=HYPER_CROSS" * (self.region_type == RegionType.HYPER_CROSS)
        )


def _window(size: tuple, stride: tuple, dilation: tuple) -> Geometry:
    """An odd axis is centred on its site, and an even one starts there."""
    padding = tuple([cells % 2 * (cells // 2) * step for cells, step in zip(size, dilation, strict=True)])
    return Geometry(size[::-1], stride[::-1], padding[::-1], dilation[::-1])

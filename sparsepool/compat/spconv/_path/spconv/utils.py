"""spconv's voxelisers for NumPy arrays, which come and go wrapped as `cumm.tensorview` tensors."""

from collections.abc import Sequence
from typing import Any, ClassVar

from cumm import tensorview

from sparsepool.compat.spconv.utils import PointToVoxel
from sparsepool.rules.arrays import as_tensor


class _Point2VoxelCPU:
    _dims: ClassVar[int]

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:
        if len(vsize_xyz) != self._dims:
            raise ValueError(f"vsize_xyz has {len(vsize_xyz)} values; expected {self._dims}.")
        limits = (num_point_features, max_num_voxels, max_num_points_per_voxel)
        self._voxelize = PointToVoxel(vsize_xyz, coors_range_xyz, *limits)
        self.grid_size = self._voxelize.grid_size

    def point_to_voxel(self, points: Any, clear_voxels: bool = True) -> tuple[Any, ...]:
        """The voxels, their indices and their point counts, as `PointToVoxel` gives them."""
        return self._generate(points, empty_mean=False)

    def point_to_voxel_empty_mean(self, points: Any, clear_voxels: bool = True) -> tuple[Any, ...]:
        """As `point_to_voxel`, with each voxel's mean in its unfilled places."""
        return self._generate(points, empty_mean=True)

    def _generate(self, points: Any, empty_mean: bool) -> tuple[Any, ...]:
        array = points.numpy_view() if isinstance(points, tensorview.Tensor) else points
        results = self._voxelize(as_tensor("points", array), empty_mean=empty_mean)
        return tuple(tensorview.from_numpy(result.numpy()) for result in results)


class Point2VoxelCPU1d(_Point2VoxelCPU):
    _dims = 1


class Point2VoxelCPU2d(_Point2VoxelCPU):
    _dims = 2


class Point2VoxelCPU3d(_Point2VoxelCPU):
    _dims = 3


class Point2VoxelCPU4d(_Point2VoxelCPU):
    _dims = 4

"""spconv's voxelisers for NumPy arrays. Those of 2.x wrap them as `cumm.tensorview` tensors."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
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


class VoxelGenerator:
    """The voxeliser of spconv 1.x, for any number of columns after x, y and z."""

    def __init__(
        self,
        voxel_size: Sequence[float],
        point_cloud_range: Sequence[float],
        max_num_points: int,
        max_voxels: int = 20000,
        full_mean: bool = False,
        block_filtering: bool = False,
        **block_options: Any,
    ) -> None:
        for name, value in ("full_mean", full_mean), ("block_filtering", block_filtering):
            if value:
                raise NotImplementedError(f"{name}=True of spconv 1.x is not supported.")
        self.voxel_size = np.array(voxel_size, np.float32)
        self.point_cloud_range = np.array(point_cloud_range, np.float32)
        self.max_num_points_per_voxel, self._max_voxels = max_num_points, max_voxels
        self.grid_size = np.array(self._voxelizer(len(voxel_size), None).grid_size[::-1])

    def _voxelizer(self, columns: int, max_voxels: int | None) -> PointToVoxel:
        limits = columns, max_voxels or self._max_voxels, self.max_num_points_per_voxel
        return PointToVoxel(self.voxel_size.tolist(), self.point_cloud_range.tolist(), *limits)

    def generate(self, points: np.ndarray, max_voxels: int | None = None) -> Any:
        """The voxels, their indices and their point counts, as `PointToVoxel` gives them."""
        cloud = as_tensor("points", points)
        return tuple(part.numpy() for part in self._voxelizer(cloud.shape[-1], max_voxels)(cloud))


class VoxelGeneratorV2(VoxelGenerator):
    def generate(self, points: np.ndarray, max_voxels: int | None = None) -> Any:
        voxels, coordinates, counts = super().generate(points, max_voxels)
        is_filled = np.arange(voxels.shape[1]) < counts[:, None]
        return {
            "voxels": voxels,
            "coordinates": coordinates,
            "num_points_per_voxel": counts,
            "voxel_point_mask": is_filled[..., None].astype(voxels.dtype),
            "voxel_num": len(voxels),
        }

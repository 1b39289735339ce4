"""spconv's voxeliser, which keeps the first few points of the first few voxels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsepool.checks import check_floats, check_integer
from sparsepool.kernels.tables import Box
from sparsepool.rules.geometry import MAX_DIMS
from sparsepool.rules.sites import Sites


class PointToVoxel:
    """Cuts the box `coors_range_xyz`, its least corner and then its greatest, into cells of `vsize_xyz`.

    Cells are found in float32, as spconv finds them, and their indices run z, y, x. Voxels come in the order
    of their first points, on every device.
    """

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: Any = "cpu",
    ) -> None:
        self.ndim, self.device = len(vsize_xyz), torch.device(device)
        if not 1 <= self.ndim <= MAX_DIMS or len(coors_range_xyz) != 2 * self.ndim:
            raise ValueError(
                f"vsize_xyz has {self.ndim} values and coors_range_xyz {len(coors_range_xyz)}; "
                f"expected 1 to {MAX_DIMS}, and twice as many."
            )
        self.num_point_features = check_integer("num_point_features", num_point_features, self.ndim)
        self.max_num_voxels = check_integer("max_num_voxels", max_num_voxels, 1)
        self.max_num_points_per_voxel = check_integer("max_num_points_per_voxel", max_num_points_per_voxel, 1)
        values = [float(value) for value in (*vsize_xyz, *coors_range_xyz)]
        size, low, high = torch.tensor(values, dtype=torch.float32, device="cpu").view(3, -1).flip(1)
        cells = ((high - low) / size).tolist()
        if not (size > 0).all() or not all(0.5 <= count < 2**31 for count in cells):
            raise ValueError(
                f"vsize_xyz {values[: self.ndim]} cuts coors_range_xyz {values[self.ndim :]} into "
                f"{cells[::-1]} cells; expected positive sizes, and 1 to 2^31 cells on each axis."
            )
        self.vsize, self.coors_range = size.tolist(), low.tolist() + high.tolist()
        self.grid_size = [int(count + 0.5) for count in cells]
        self.grid_stride = [math.prod(self.grid_size[axis + 1 :]) for axis in range(self.ndim)]
        Box.of([0] * (2 + self.ndim) + [cells - 1 for cells in self.grid_size]).check(
            "the cells of coors_range_xyz"
        )

    def __call__(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """float32 `[voxels, max_num_points_per_voxel, features]`, their indices, and their point counts.

        Unfilled places hold 0, or with `empty_mean` the mean of the voxel's points.
        """
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """As a call, and also each point's voxel, or -1."""
        if check_floats("pc", pc).ndim != 2 or pc.shape[1] != self.num_point_features:
            raise ValueError(f"pc has shape {list(pc.shape)}; expected [N, {self.num_point_features}].")
        if pc.device.type != self.device.type:
            raise ValueError(f"pc is on {pc.device}; expected {self.device}, the voxeliser's device.")
        pc, room = pc.detach(), self.max_num_points_per_voxel
        inside, coords = self._cells(pc)
        sites, (order, starts, _) = Sites(coords, None, 1, may_repeat=True, check=False).distinct()
        assert order is not None and starts is not None
        kept = order[starts[:-1]].argsort()[: self.max_num_voxels]
        firsts, sizes = starts[kept], starts.diff()
        counts = sizes[kept].clamp(max=room)

        points = inside[order]  # By site.
        numbers = kept.new_full((len(sizes),), -1)
        numbers[kept] = torch.arange(len(kept), device=pc.device)
        voxel_of_point = kept.new_full((len(pc),), -1)
        voxel_of_point[points] = numbers.repeat_interleave(sizes, output_size=len(points))

        is_filled = torch.arange(room, device=pc.device) < counts[:, None]
        voxel, place = is_filled.nonzero(as_tuple=True)
        voxels = pc.new_zeros((len(kept), room, pc.shape[1]), dtype=torch.float32)
        voxels[voxel, place] = pc.index_select(0, points[firsts[voxel] + place]).float()
        if empty_mean:
            voxels = voxels.where(is_filled[..., None], voxels.sum(1, keepdim=True) / counts[:, None, None])
        return voxels, sites.coords[kept, 1:], counts, voxel_of_point

    def _cells(self, pc: Tensor) -> tuple[Tensor, Tensor]:
        """The points inside the box, and the site of each."""
        dtype = torch.promote_types(pc.dtype, torch.float32)
        grid = [self.coors_range[: self.ndim], self.vsize, self.grid_size]
        low, size, limit = pc.new_tensor(grid, dtype=dtype)
        cells = ((pc[:, : self.ndim].flip(1) - low) / size).floor_()
        inside = ((cells >= 0) & (cells < limit)).all(1).nonzero()[:, 0]
        return inside, torch.nn.functional.pad(cells.index_select(0, inside).int(), (1, 0))


def gather_features_by_pc_voxel_id(
    seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0
) -> Tensor:
    """Each point's row of `seg_res_features`, or `invalid_value` for a point in no voxel."""
    spare = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat([seg_res_features, spare])[pc_voxel_id.to(seg_res_features.device)]

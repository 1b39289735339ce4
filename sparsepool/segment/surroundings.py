"""What a point's surroundings say of it: its height above the ground, and the contrast of its intensity.

Lengths are in voxels. All is torch, for it runs on the training device and is exported with the model.
Nothing depends on the order of the rows, and saved models depend on every number here.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparsepool import rules
from sparsepool.voxels import voxelize

_FINEST = 4  # The narrowest column. Each other width is a multiple of it.
_LEAST_SLABS, _LEAST_SHARE = 4, 0.01  # around a point that is no stray; see `_on_surface`
_REFITS = 3
_STIFFNESS = 0.02  # How much a plane prefers to lie level. It decides where the points lie in a line.
_ROUGHNESS = 0.03  # A point this far above a plane, in column widths, counts half.


class _Cells:
    """The occupied cells of a grid, with the sums of the values in each."""

    def __init__(self, points: Tensor, values: Tensor, size: float | Sequence[float], sample: Tensor) -> None:
        voxels = voxelize(points, values, size, sample, reduce="sum")
        self.coords, self.sums, self.inverse = voxels.tensor.coords, voxels.tensor.features, voxels.inverse
        self._neighbors: Tensor | None = None

    def columns(self, values: Tensor, width: int) -> "_Cells":
        """These cells in upright columns, each `width` of them across."""
        return _Cells(self.coords[:, 1:3] + 0.5, values, width, self.coords[:, 0])

    def around(self, values: Tensor) -> Tensor:
        """`[3^D, cells, ...]`: the values of each cell's neighbours and its own, with 0 for an empty cell."""
        if self._neighbors is None:
            self._neighbors = rules.submanifold(self.coords, 3).neighbors + 1
        padded = torch.cat([torch.zeros_like(values[:1]), values])
        return padded.index_select(0, self._neighbors.flatten()).unflatten(0, self._neighbors.shape)


class Surroundings:
    """The points in slabs a voxel thick, the slabs in columns, and those in wider columns."""

    def __init__(
        self, points: Tensor, sample: Tensor, widths: Sequence[int], intensity: Tensor | None
    ) -> None:
        self.points, self.intensity = points, intensity
        ones = torch.ones_like(points[:, :1], dtype=torch.float32)
        powers = ones if intensity is None else torch.cat([ones, intensity, intensity.square()], dim=1)
        self.slabs = _Cells(points, powers, (_FINEST, _FINEST, 1), sample)
        # A column sums its points, then its slabs and their means. Were each point's intensity to count,
        # a heap of missed returns would outweigh all else.
        counts = self.slabs.sums[:, :1]
        self.finest = self.slabs.columns(torch.cat([counts, self.slabs.sums / counts], dim=1), 1)
        self.column = self.finest.inverse.index_select(0, self.slabs.inverse)  # of each point
        # A wider one sums its finest columns in the place of the points.
        sums = torch.cat([torch.ones_like(self.finest.sums[:, :1]), self.finest.sums[:, 1:]], dim=1)
        self.wider = {width: self.finest.columns(sums, width // _FINEST) for width in {*widths} - {_FINEST}}

    def heights(self, minima: Sequence[int], planes: Sequence[int]) -> Tensor:
        """float32 `[N, len(minima) + len(planes)]`, for columns of these widths.

        The first are above the lowest point of the point's own column. The others are above a plane through
        the lowest points of that column and the eight around it, and so stay the same on a slope.
        """
        points, strays = self.points, (~self._on_surface()).to(self.points.dtype)
        finest = _lowest(
            [*points.unbind(1), strays.index_select(0, self.slabs.inverse)], self.column, self.finest
        )
        offsets, nearby, rows, start = {}, [], [], 0
        for width in sorted({*minima, *planes}):
            columns, lowest, own, area = self.finest, finest, self.column, torch.ones_like(finest[:, :1])
            if width != _FINEST:
                columns = self.wider[width]
                lowest = _lowest(finest.unbind(1), columns.inverse, columns)
                own, area = columns.inverse.index_select(0, own), columns.sums[:, :1].to(points.dtype)
            offsets[width] = (points - lowest[:, :3].index_select(0, own)).float()
            if width in planes:
                nearby.append(_nearby(lowest, area, columns, width))
                rows.append((width, own + start))
                start += lowest.shape[0]

        heights = [offsets[width][:, 2].clamp(min=0) for width in minima]
        if planes:
            fitted = _planes(torch.cat(nearby, dim=1))  # all widths at once, for its many small operators
            for width, own in rows:
                plane, (x, y, z) = fitted.index_select(0, own).unbind(1), offsets[width].unbind(1)
                heights.append(z - plane[2] * width - (plane[0] * x + plane[1] * y))
        return torch.stack(heights, dim=1)

    def contrast(self) -> Tensor:
        """`[N, 1]`: the intensity, in standard deviations from the mean of the nine widest columns around.

        That is the same in any sensor's range and, unlike the whole scan's figures, the same in any mosaic.
        """
        assert self.intensity is not None
        columns = self.wider[max(self.wider)]
        slabs, total, squares = columns.around(columns.sums[:, 1:]).sum(0).unbind(1)
        mean, square = total / slabs, squares / slabs
        # The floor keeps the rounding of an even intensity from being magnified.
        deviation = torch.maximum(square - mean.square(), 1e-4 * square + 1e-30).sqrt()
        own = torch.stack([mean, deviation], dim=1)[columns.inverse].index_select(0, self.column)
        return (self.intensity - own[:, :1]) / own[:, 1:]

    def _on_surface(self) -> Tensor:
        """Whether each slab has company at its own level. A stray under the ground has none.

        The 27 slabs around it must also hold a share of the points in their 9 columns, or in a dense scan a
        handful of strays would vouch for one another.
        """
        nearby = self.slabs.around(self.slabs.sums[:, 0])
        total = self.finest.around(self.finest.sums[:, 0]).sum(0)[self.finest.inverse]
        return (nearby.sign().sum(0) >= _LEAST_SLABS) & (nearby.sum(0) >= _LEAST_SHARE * total)


def _lowest(keys: Sequence[Tensor], column: Tensor, columns: _Cells) -> Tensor:
    """Each column's lowest point, as x, y, z and 1 for a stray. Strays count only where all are."""
    least, running = {}, torch.ones_like(column, dtype=torch.bool)
    start = keys[0].new_full(columns.coords.shape[:1], torch.inf)
    for key in (3, 2, 0, 1):  # x and y break ties
        values = keys[key].where(running, torch.inf)
        least[key] = start.scatter_reduce(0, column, values, "amin")
        running = values == least[key].index_select(0, column)
    return torch.stack([least[key] for key in range(4)], dim=1)


def _nearby(lowest: Tensor, area: Tensor, columns: _Cells, width: int) -> Tensor:
    """`[9, columns, 4]`: the lowest points around each column's own, in widths from it, and their weights."""
    # A sliver of a column at the scan's edge is likelier to miss the ground, so a column weighs as its area.
    nearby = columns.around(torch.cat([lowest[:, :3], area * (1 - 0.999999 * lowest[:, 3:])], dim=1))
    return torch.cat([(nearby[..., :3] - lowest[:, :3]) / width, nearby[..., 3:]], dim=2).float()


def _planes(nearby: Tensor) -> Tensor:
    """`[columns, 3]`: each plane's slopes along x and y, and its height over the column's lowest point."""
    offsets, trust = nearby[..., :3], nearby[..., 3:]
    weights = trust
    for _ in range(_REFITS + 1):
        weights = weights / weights.sum(0)
        centre = (weights * offsets).sum(0)
        spread = offsets - centre
        moments = ((weights * spread[..., :2])[..., None] * spread[..., None, :]).sum(0)
        xx, xy, xz, _, yy, yz = moments.flatten(1).unbind(1)
        xx, yy = xx + _STIFFNESS, yy + _STIFFNESS
        slopes = torch.stack([xz * yy - yz * xy, yz * xx - xz * xy], dim=1) / (xx * yy - xy * xy)[:, None]
        # Roofs and crowns lie above the ground and nothing below, so the next fit leans to the lower points.
        rises = spread[..., 2:] - (spread[..., :2] * slopes).sum(2, keepdim=True)
        weights = trust / (1 + (rises.clamp(min=0) / _ROUGHNESS).square())
    level = centre[:, 2:] - (slopes * centre[:, :2]).sum(1, keepdim=True)
    return torch.cat([slopes, level], dim=1)

"""From points to a sparse tensor, and from that to points or a dense array."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparsepool.checks import check_floats, check_integer, check_tensor
from sparsepool.compat._points import gather, points_on
from sparsepool.compat.sparseconvnet.containers import _KeepsSize
from sparsepool.compat.sparseconvnet.tensor import Metadata, SparseConvNetTensor, _axes, _checked
from sparsepool.compat.sparseconvnet.utils import toLongTensor
from sparsepool.kernels.indexing import positions
from sparsepool.rules.sites import make_sites
from sparsepool.tensor import check_features

_REDUCTIONS = ("first", "first", "last", "sum", "mean")


class InputLayer(nn.Module):
    """Takes `[coords, features]` or `[coords, features, batch_size]`, with the batch index last or absent.

    Of points on one site, mode 1 keeps the first, 2 the last, 3 their sum and 4 their mean. 0 refuses them.
    """

    def __init__(self, dimension: int, spatial_size: Any, mode: int = 3) -> None:
        super().__init__()
        self.dimension, self.spatial_size = dimension, toLongTensor(dimension, spatial_size)
        self.mode, self.device = check_integer("mode", mode, 0, 4), None

    def to(self, device: Any) -> "InputLayer":  # type: ignore[override]
        """Features will be moved there."""
        self.device = device
        return self

    def forward(self, input: Sequence[Any]) -> SparseConvNetTensor:
        coords, dims = check_tensor("coords", input[0]), self.dimension
        if coords.ndim != 2 or coords.shape[1] not in (dims, dims + 1):
            raise ValueError(f"coords are {list(coords.shape)}; expected [N, {dims}] or [N, {dims + 1}].")
        coords = nn.functional.pad(coords, (1, 0)) if coords.shape[1] == dims else coords.roll(1, 1)
        return self._begin(coords, input[1], input[2] if len(input) > 2 else 0)

    def _begin(self, coords: Tensor, features: Tensor, samples: int) -> SparseConvNetTensor:
        features, metadata = check_floats("features", features).to(self.device), Metadata(self.dimension)
        coords, size = coords.to(features.device, torch.int64), _axes(self.spatial_size)
        check_features(features, coords)
        sites = make_sites(coords, size, allow_repeats=self.mode > 0)
        sites.batch_size = torch.sym_max(sites.batch_size, int(samples))
        metadata._points, metadata._input_size, metadata._input_mode = points_on(sites), size, self.mode
        metadata._sets[size] = metadata._points.sites
        merged = metadata._points.merge(features, _REDUCTIONS[self.mode])
        return SparseConvNetTensor(merged, metadata, self.spatial_size)


class BLInputLayer(InputLayer):
    """Takes `[B, L, D]` and `[B, L, C]`. A point whose first coordinate is negative is padding."""

    def forward(self, input: Sequence[Any]) -> SparseConvNetTensor:
        coords, features = check_tensor("coords", input[0]), check_floats("features", input[1])
        if features.ndim != 3 or coords.shape != (*features.shape[:2], self.dimension):
            raise ValueError(
                f"coords are {list(coords.shape)} and features {list(features.shape)}; "
                f"expected [B, L, {self.dimension}] and [B, L, C]."
            )
        is_point = coords[..., 0] >= 0
        sites = torch.cat([is_point.nonzero()[:, :1], coords[is_point].long()], dim=1)
        x = self._begin(sites, features[is_point.to(features.device)], len(coords))
        x.metadata._is_point = is_point
        return x


class OutputLayer(nn.Module):
    """The row of each input point's site, or 0 for a point that mode 1 or 2 dropped."""

    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.dimension = dimension

    def forward(self, input: SparseConvNetTensor) -> Tensor:
        x, metadata = _checked(input, self.dimension), input.metadata
        if x.spatial_shape != metadata._input_size:
            raise ValueError(
                f"spatial_size is {x.spatial_shape}; expected the input's, {metadata._input_size}."
            )
        if metadata._points.groups is None:
            return x.features
        rows = metadata._points.rows()
        if metadata._input_mode < 3:
            numbers = positions(rows)
            kept = metadata._points.merge(numbers, _REDUCTIONS[metadata._input_mode])
            rows = rows.where(kept[rows] == numbers, -1)
        return gather(x.features, rows.to(x.features.device))


class BLOutputLayer(OutputLayer):
    """`[B, L, C]`, with 0 for padding."""

    def forward(self, input: SparseConvNetTensor) -> Tensor:
        rows, is_point = super().forward(input), input.metadata._is_point
        if is_point is None:
            raise ValueError("a BLOutputLayer follows a BLInputLayer; after an InputLayer, use OutputLayer.")
        return rows.new_zeros((*is_point.shape, rows.shape[1])).index_put((is_point.to(rows.device),), rows)


class SparseToDense(_KeepsSize):
    """`[B, C, *spatial_size]`."""

    def __init__(self, dimension: int, nPlanes: int) -> None:
        super().__init__()
        self.dimension, self.nPlanes = dimension, nPlanes

    def forward(self, input: SparseConvNetTensor) -> Tensor:
        return _checked(input, self.dimension).dense()

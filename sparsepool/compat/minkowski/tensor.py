"""MinkowskiEngine's two tensors: features on integer sites, and features on points."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsepool.checks import check_floats
from sparsepool.compat._points import Points, gather
from sparsepool.compat.minkowski._rows import Rows, check_rows, reduction_of
from sparsepool.compat.minkowski.keys import CoordinateMapKey, cells_of
from sparsepool.compat.minkowski.manager import CoordinateManager
from sparsepool.compat.minkowski.options import SparseTensorQuantizationMode as Mode
from sparsepool.functional.interpolation import interpolate
from sparsepool.kernels.active_pooling import group_rows, pool_groups
from sparsepool.rules.geometry import Sizes, per_axis
from sparsepool.tensor import Parts, check_features, on_sites


class SparseTensor(Rows):
    """Features `[N, C]` on `coordinates`, `[N, 1 + D]` with the batch index first, or on a manager's key.

    Rows keep their order, and those on one site become one. `allocator_type` and `minkowski_algorithm` have
    no effect.
    """

    _points: Points | None = None

    def __init__(
        self,
        features: Tensor,
        coordinates: Tensor | None = None,
        tensor_stride: Sizes = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: Mode = Mode.RANDOM_SUBSAMPLE,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
        requires_grad: bool | None = None,
        device: Any = None,
    ) -> None:
        features, coordinates = self._begin(
            features, coordinates, coordinate_map_key, coordinate_manager, device
        )
        self.quantization_mode = quantization_mode
        if coordinates is None:
            check_features(features, self._manager._sites(self._key).coords)
        else:
            self._key, self._points = self._manager._insert_sites(coordinates, tensor_stride)
            features = _merged(features, self._points, quantization_mode)
        self._F = features if requires_grad is None else features.requires_grad_(requires_grad)

    coordinate_map_key = Rows.coordinate_key

    def _get_coordinates(self) -> Tensor:
        return self._manager.get_coordinates(self._key)

    def _parts(self) -> Parts:
        manager = self._manager
        # A global pool makes its sites again whenever they are missing.
        keys = self._key, *[key for key in manager._sets if key != self._key and min(key.stride)]
        layout = keys, manager._batch_size, manager._tags, self.quantization_mode
        return Parts(self._F, tuple(map(manager._sites, keys)), layout, owner=manager)

    @classmethod
    def _from_parts(cls, parts: Parts) -> "SparseTensor":
        layout: Any = parts.layout
        (keys, batch_size, tags, mode), manager = (
            layout,
            parts.owner or CoordinateManager(parts.sites[0].dims),
        )
        manager._batch_size, manager._tags = max(manager._batch_size, batch_size), max(manager._tags, tags)
        manager._sets = {**dict(zip(keys, parts.sites, strict=True)), **manager._sets}
        x = object.__new__(cls)
        x._F, x._key, x._manager, x.quantization_mode = parts.features, keys[0], manager, mode
        return x

    def _given_points(self) -> Points:
        if self._points is None:
            raise AttributeError("only a tensor built from coordinates has unique_index and inverse_mapping.")
        return self._points

    unique_index = property(lambda self: self._given_points().firsts())
    inverse_mapping = property(lambda self: self._given_points().rows())

    def _combined(self, other: Any, function: Callable[[Any, Any], Tensor]) -> "SparseTensor":
        """On the union of the sites. One that only `other` has counts as 0 here."""
        if not isinstance(other, SparseTensor) or other._key == self._key:
            return super()._combined(other, function)
        self._check_manager(other)
        key, (ours, theirs) = self._manager._union([self._key, other._key])
        out = self._F.new_zeros((self._manager.size(key), self._F.shape[1])).index_copy(0, ours, self._F)
        met = function(out.index_select(0, theirs), other._F)
        return self._like(out.to(met.dtype).index_copy(0, theirs, met), key)

    def dense(
        self, shape: Sequence[int] | None = None, min_coordinate: Any = None, contract_stride: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`[B, C, *cells]`, the least coordinate and the stride. Only a given `min_coordinate` shifts it."""
        coordinates, stride = self._get_coordinates().long(), torch.tensor(self.tensor_stride).int()
        if shape is not None and len(shape) != self.D + 2:
            raise ValueError(f"shape is {list(shape)}; expected [B, C] and {self.D} axes.")
        if not len(self):
            if shape is None:
                raise ValueError("a tensor without rows needs a shape to be made dense.")
            return (
                self._F.new_zeros(shape[0], self.shape[1], *shape[2:]),
                coordinates.new_zeros(self.D).int(),
                stride,
            )
        batch, cells, steps = coordinates[:, :1], coordinates[:, 1:], stride.to(self.device).clamp(min=1)
        if min_coordinate is None:
            least = cells.amin(0, keepdim=True).int()
        else:
            least = torch.as_tensor(min_coordinate, device=self.device).expand(1, self.D)
            if bool((least % steps).any()):
                raise ValueError(
                    f"min_coordinate {least.tolist()} must be a multiple of {self.tensor_stride}."
                )
            cells = cells - least
        if bool((cells < 0).any()):
            lowest = coordinates[:, 1:].amin(0).tolist()
            raise ValueError(f"coordinates go down to {lowest}; give a min_coordinate that is no greater.")
        places = torch.cat([batch, cells // steps if contract_stride else cells], dim=1)
        needed = (places.amax(0) + 1).tolist()
        size = needed if shape is None else [shape[0], *shape[2:]]
        if any(ours > given for ours, given in zip(needed, size, strict=True)):
            raise ValueError(f"shape has room for {size} samples and cells, but the sites need {needed}.")
        dense = self._F.new_zeros((size[0], self.shape[1], *size[1:]))
        dense.movedim(1, -1)[places.unbind(1)] = self._F
        return dense, least, stride

    def features_at_coordinates(self, query_coordinates: Tensor) -> Tensor:
        """Multilinear interpolation at `[P, 1 + D]`. A corner without a site counts as 0."""
        query = self._manager._checked(check_floats("query_coordinates", query_coordinates)).detach()
        # In float64, so that moving to the cells' centres rounds no large coordinate.
        points = query[:, 1:].double() / query.new_tensor(self.tensor_stride) + 0.5
        x = on_sites(self._F, self._manager._sites(self._key))
        return interpolate(x, points.flip(1), query[:, 0].round().int())

    def interpolate(self, X: "TensorField") -> "TensorField":
        return check_rows(X, TensorField)._like(self.features_at_coordinates(X.C))

    def slice(self, X: "TensorField | SparseTensor") -> "TensorField":
        """For each point that `X` was built from, the row of the site that holds it, or 0 if none does."""
        self._check_manager(X)
        if isinstance(X, TensorField):
            return X._like(gather(self._F, X.inverse_mapping(self._key)))
        rows = X.inverse_mapping
        features = gather(X._aligned(self), rows)
        return TensorField(features, self._get_coordinates()[rows], coordinate_manager=self._manager)

    def cat_slice(self, X: "TensorField | SparseTensor") -> "TensorField":
        """`slice`, with the channels of `X` after it."""
        field = self.slice(X)
        return field._like(
            torch.cat([field._F, X._F if isinstance(X, TensorField) else X.slice(X)._F], dim=1)
        )


class TensorField(Rows):
    """Features on points with floating-point coordinates, which may share a cell."""

    def __init__(
        self,
        features: Tensor,
        coordinates: Tensor | None = None,
        tensor_stride: Sizes = 1,
        coordinate_field_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: Mode = Mode.UNWEIGHTED_AVERAGE,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
        requires_grad: bool | None = None,
        device: Any = None,
    ) -> None:
        key, self.quantization_mode = coordinate_field_map_key, quantization_mode
        features, coordinates = self._begin(features, coordinates, key, coordinate_manager, device)
        if coordinates is None:
            check_features(features, self._manager._field(self._key))
        else:
            self._key, self._C = self._manager.insert_field(coordinates, tensor_stride), coordinates
        self._F = features if requires_grad is None else features.requires_grad_(requires_grad)

    coordinate_field_map_key = Rows.coordinate_key

    def _get_coordinates(self) -> Tensor:
        return self._manager.get_coordinate_field(self._key)

    def _on(self, features: Tensor, key: CoordinateMapKey) -> SparseTensor:
        return SparseTensor(features, coordinate_map_key=key, coordinate_manager=self._manager)

    def sparse(
        self,
        tensor_stride: Sizes = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        quantization_mode: Mode | None = None,
    ) -> SparseTensor:
        """A row for each cell that holds points, or for each site under `coordinate_map_key`."""
        mode, manager = quantization_mode or self.quantization_mode, self._manager
        if coordinate_map_key is None:
            stride = per_axis("tensor_stride", tensor_stride, self.D, 1)
            key, points = manager._insert(cells_of(manager._field(self._key), stride), stride)
            manager._field_rows[self._key, key] = points.rows()
            return self._on(_merged(self._F, points, mode), key)
        groups = group_rows(self.inverse_mapping(coordinate_map_key).int(), manager.size(coordinate_map_key))
        if (reduction := reduction_of(mode)) != "first":
            return self._on(pool_groups(self._F, groups, reduction).out, coordinate_map_key)
        order, starts, _ = groups
        assert order is not None and starts is not None
        firsts = torch.cat([order, order.new_zeros(1)])[starts[:-1]].where(starts.diff() > 0, -1)
        return self._on(gather(self._F, firsts), coordinate_map_key)

    def splat(self) -> SparseTensor:
        """Share each point's features among the corners of its cell, by their multilinear weights."""
        points = self._manager._field(self._key)
        corners = points.new_tensor([(0, *corner) for corner in itertools.product((0, 1), repeat=self.D)])
        sites = points.floor()[:, None] + corners
        weights = (1 - (sites - points[:, None])[..., 1:].abs()).prod(2, keepdim=True).to(self.dtype)
        shares, mode = (self._F[:, None] * weights).flatten(0, 1), Mode.UNWEIGHTED_SUM
        return SparseTensor(
            shares, sites.flatten(0, 1), coordinate_manager=self._manager, quantization_mode=mode
        )

    def inverse_mapping(self, sparse_tensor_map_key: CoordinateMapKey) -> Tensor:
        """The row of the site that holds each point, or -1."""
        manager, pair = self._manager, (self._key, sparse_tensor_map_key)
        if pair not in manager._field_rows:
            manager._field_rows[pair] = manager._rows_holding(pair[1], manager._field(self._key))
        return manager._field_rows[pair]


def _merged(features: Tensor, points: Points, mode: Mode) -> Tensor:
    reduction = reduction_of(mode)
    if points.groups is None:  # A copy, so that a layer that works in place leaves the caller's tensor alone.
        return features if mode == Mode.NO_QUANTIZATION else features.clone()
    if mode == Mode.NO_QUANTIZATION and points.sites.coords.shape[0] != features.shape[0]:
        raise ValueError("coordinates repeat a site, so they need another mode than NO_QUANTIZATION.")
    return points.merge(features, reduction)


def _key_or_coordinates(input: SparseTensor, coordinates: Any) -> Any:
    """A layer's second argument, as the manager takes it."""
    check_rows(input, SparseTensor)
    if not isinstance(coordinates, SparseTensor):
        return coordinates
    input._check_manager(coordinates)
    return coordinates._key

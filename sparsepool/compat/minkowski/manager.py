"""The site sets that the tensors of one input share, and the rules by which layers move between them."""

import itertools
from typing import Any

import torch
from torch import Tensor

from sparsepool.checks import check_integer, check_tensor
from sparsepool.compat._points import Points, joined, points_on, rows_in
from sparsepool.compat.minkowski.keys import CoordinateMapKey, cells_of, coordinates_of
from sparsepool.compat.minkowski.options import KernelGenerator, RegionType, SparseTensorOperationMode
from sparsepool.functional.cross_conv import lines_of
from sparsepool.functional.routes import Route
from sparsepool.kernels.active_pooling import group_rows
from sparsepool.kernels.indexing import positions
from sparsepool.kernels.tables import Axes, Groups
from sparsepool.kernels.tracing import tracing
from sparsepool.rules.floor import floor_sites
from sparsepool.rules.geometry import MAX_DIMS, Sizes, per_axis
from sparsepool.rules.sites import Sites, make_sites


class CoordinateManager:
    """Holds site sets under keys. The arguments after `D` have no effect."""

    def __init__(
        self,
        D: int = 0,
        num_threads: int = -1,
        coordinate_map_type: Any = None,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
    ) -> None:
        self.D = check_integer("D", D, 1, MAX_DIMS)
        self._sets: dict[CoordinateMapKey, Sites] = {}
        self._fields: dict[CoordinateMapKey, Tensor] = {}
        # For a field and a site set, the row of the site that holds each point.
        self._field_rows: dict[tuple[CoordinateMapKey, CoordinateMapKey], Tensor] = {}
        self._batch_size = self._tags = 0

    def _sites(self, key: CoordinateMapKey) -> Sites:
        sites = self._sets.get(key)
        if sites is None:
            raise ValueError(f"{key} is not in this coordinate manager; pass the manager that made it.")
        return sites.current()

    def _add(self, sites: Sites, stride: Axes, tag: str = "") -> CoordinateMapKey:
        key = CoordinateMapKey(stride, tag)
        if key in self._sets:
            key = self._new_key(stride, tag)
        self._sets[key] = sites
        return key

    def _new_key(self, stride: Axes, kind: str) -> CoordinateMapKey:
        """With a tag that no set has at any stride, so that striding it finds no other's sites."""
        self._tags += 1
        return CoordinateMapKey(stride, f"{kind}-{self._tags}")

    def _add_apart(self, sites: Sites, stride: Axes, kind: str) -> CoordinateMapKey:
        return self._add(sites, stride, self._new_key(stride, kind).tag)

    def _checked(self, coordinates: Tensor) -> Tensor:
        if check_tensor("coordinates", coordinates).shape[1:] != (self.D + 1,):
            raise ValueError(
                f"coordinates are {list(coordinates.shape)}; expected [N, {self.D + 1}], batch index first."
            )
        return coordinates

    def _insert(self, cells: Tensor, stride: Axes, tag: str = "") -> tuple[CoordinateMapKey, Points]:
        points = points_on(make_sites(cells, allow_repeats=True))
        self._batch_size = torch.sym_max(self._batch_size, points.sites.batch_size)
        return self._add(points.sites, stride, tag), points

    def _insert_sites(
        self, coordinates: Tensor, stride: Sizes, tag: str = ""
    ) -> tuple[CoordinateMapKey, Points]:
        stride = per_axis("tensor_stride", stride, self.D, 1)
        cells = cells_of(self._checked(coordinates), stride)
        if max(stride) > 1 and not bool((coordinates_of(cells, stride) == coordinates // 1).all()):
            raise ValueError(f"coordinates must be multiples of tensor_stride {list(stride)}.")
        return self._insert(cells, stride, tag)

    def insert_and_map(
        self, coordinates: Tensor, tensor_stride: Sizes = 1, string_id: str = ""
    ) -> tuple[CoordinateMapKey, tuple[Tensor, Tensor]]:
        """A new set's key, with each site's first row and each row's site."""
        key, points = self._insert_sites(coordinates, tensor_stride, string_id)
        return key, (points.firsts(), points.rows())

    def insert_field(
        self, coordinates: Tensor, tensor_stride: Sizes, string_id: str = ""
    ) -> CoordinateMapKey:
        key = self._new_key(per_axis("tensor_stride", tensor_stride, self.D, 1), f"{string_id}field")
        kept = torch.promote_types(self._checked(coordinates).dtype, torch.float32)
        self._fields[key] = coordinates.to(kept, copy=True)
        if coordinates.shape[0]:
            self._batch_size = max(self._batch_size, int(coordinates[:, 0].max()) + 1)
        return key

    def _field(self, key: CoordinateMapKey) -> Tensor:
        if key not in self._fields:
            raise ValueError(f"{key} is no field of this coordinate manager; pass the manager that made it.")
        return self._fields[key]

    def get_coordinate_field(self, key: CoordinateMapKey) -> Tensor:
        return self._field(key).clone()

    def _key(self, key_or_stride: CoordinateMapKey | Sizes) -> CoordinateMapKey:
        if isinstance(key_or_stride, CoordinateMapKey):
            return key_or_stride
        return CoordinateMapKey(per_axis("tensor_stride", key_or_stride, self.D, 0))

    def get_coordinates(self, coords_key_or_tensor_strides: CoordinateMapKey | Sizes) -> Tensor:
        key = self._key(coords_key_or_tensor_strides)
        return coordinates_of(self._sites(key).coords, key.stride)

    def size(self, coordinate_map_key: CoordinateMapKey) -> int:
        return self._sites(coordinate_map_key).coords.shape[0]

    def number_of_unique_batch_indices(self) -> int:
        return self._batch_size

    def stride(
        self, coordinate_map_key: CoordinateMapKey, stride: Sizes, string_id: str = ""
    ) -> CoordinateMapKey:
        """The key of the coarser cells that hold a set's sites."""
        return self._down(coordinate_map_key, per_axis("stride", stride, self.D, 1), string_id)

    def _down(self, key: CoordinateMapKey, stride: Axes, tag: str = "") -> CoordinateMapKey:
        coarse = CoordinateMapKey([a * b for a, b in zip(key.stride, stride, strict=True)], tag or key.tag)
        if coarse not in self._sets:
            self._sets[coarse] = floor_sites(self._sites(key), stride[::-1])
        return coarse

    def _origin(self, device: torch.device) -> CoordinateMapKey:
        """The key of a global pool's output: a site for each sample, at stride 0."""
        key = CoordinateMapKey((0,) * self.D)
        if key in self._sets and not tracing() and self.size(key) != self._batch_size:
            key = CoordinateMapKey(key.stride, f"{self._batch_size} samples")
        if key not in self._sets:
            batch = torch.arange(self._batch_size, dtype=torch.int32, device=device)
            coords = torch.nn.functional.pad(batch[:, None], (0, self.D))
            self._sets[key] = Sites(coords, None, self._batch_size, check=False)
        return key

    def _samples(self, key: CoordinateMapKey) -> Groups:
        if key in self._fields:
            return group_rows(self._fields[key][:, 0].int(), self._batch_size)
        sites = self._sites(key)
        if not tracing() and sites.batch_size == self._batch_size:
            return sites.samples()
        return group_rows(sites.coords[:, 0], self._batch_size)

    def origin_map(self, key: CoordinateMapKey) -> tuple[Tensor, list[Tensor]]:
        """The batch indices, and the rows of each sample."""
        order, starts, _ = self._samples(key)
        assert order is not None and starts is not None
        return positions(starts[1:]), list(order.long().split(starts.diff().tolist()))

    def _union(self, keys: list[CoordinateMapKey]) -> tuple[CoordinateMapKey, tuple[Tensor, ...]]:
        """A new set, and where the rows of each given one lie in it."""
        if len({key.stride for key in keys}) > 1:
            raise ValueError(f"the tensors have the strides {[key.stride for key in keys]}; expected one.")
        sites, rows = joined([self._sites(key).coords for key in keys], self._batch_size)
        return self._add_apart(sites, keys[0].stride, "union"), rows

    def _rows_holding(self, key: CoordinateMapKey, coordinates: Tensor) -> Tensor:
        """The row of the site whose cell holds each point, or -1."""
        if not min(key.stride):
            return coordinates[:, 0].long()
        return rows_in(self._sites(key), cells_of(coordinates, key.stride), self._batch_size)

    def stride_map(self, in_key: CoordinateMapKey, stride_key: CoordinateMapKey) -> tuple[Tensor, Tensor]:
        """Rows of a set, and the rows of the coarser sites that hold them."""
        rows = self._rows_holding(stride_key, self.get_coordinates(in_key))
        found = (rows >= 0).nonzero()[:, 0]
        return found, rows[found]

    def _route(
        self, key: CoordinateMapKey, kernel: KernelGenerator, transposed: bool, target: Any = None
    ) -> tuple[Route, CoordinateMapKey]:
        """Where a layer leads from `key`: to `target`, a key or coordinates, if that is given."""
        if kernel.dimension != self.D:
            raise ValueError(f"the layer has dimension={kernel.dimension}, but its input has {self.D} axes.")
        inputs, stride = self._sites(key), tuple(kernel.kernel_stride)
        if target is None and not (transposed or kernel.expand_coordinates):
            out = key if max(stride) == 1 else self._down(key, stride)
            return Route(inputs, inputs if out is key else self._sites(out), kernel._geometry()), out
        if isinstance(target, CoordinateMapKey):
            stride = _ratio(key.stride, target.stride) if transposed else _ratio(target.stride, key.stride)
            return Route(inputs, self._sites(target), kernel._geometry(stride), transposed), target
        steps = tuple([a * b for a, b in zip(key.stride, stride, strict=True)])
        out = CoordinateMapKey(_ratio(key.stride, stride) if transposed else steps)
        if target is not None:
            out = self._insert_sites(target, out.stride)[0]
        elif kernel.expand_coordinates or out not in self._sets:
            out = self._add(_generated(inputs, kernel, transposed), out.stride)
        return Route(inputs, self._sites(out), kernel._geometry(), transposed), out

    def kernel_map(
        self,
        in_key: CoordinateMapKey | Sizes,
        out_key: CoordinateMapKey | Sizes,
        stride: Sizes = 1,
        kernel_size: Sizes = 3,
        dilation: Sizes = 1,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offset: Any = None,
        is_transpose: bool = False,
        is_pool: bool = False,
    ) -> dict[int, Tensor]:
        """For each offset that joins any sites, int32 `[2, pairs]`: input rows over output rows."""
        kernel = KernelGenerator(
            kernel_size, stride, dilation, False, region_type, region_offset, dimension=self.D
        )
        fine, coarse = map(self._key, (out_key, in_key) if is_transpose else (in_key, out_key))
        if is_pool and kernel.kernel_size == kernel.kernel_stride:
            pairs = [torch.stack(self.stride_map(fine, coarse))]
        else:
            centres = self.get_coordinates(coarse)
            offsets = centres.new_tensor(_offsets(kernel)) * centres.new_tensor([0, *fine.stride])
            rows = self._rows_holding(fine, (centres + offsets[:, None]).flatten(0, 1))
            rows = rows.view(len(offsets), len(centres))
            pairs = [torch.stack([met, positions(met)])[:, met >= 0] for met in rows]
        return {
            k: (pair.flip(0) if is_transpose else pair).int() for k, pair in enumerate(pairs) if pair.numel()
        }

    get_kernel_map = kernel_map


def _ratio(coarse: Axes, fine: Axes) -> Axes:
    if not min(*coarse, *fine) or any(a % b for a, b in zip(coarse, fine, strict=True)):
        raise ValueError(
            f"this layer needs the tensor stride {list(coarse)} to be a positive multiple of {list(fine)}. "
            "A transposed layer follows a strided one, or takes a tensor built with a tensor_stride."
        )
    return tuple([a // b for a, b in zip(coarse, fine, strict=True)])


def _generated(inputs: Sites, kernel: KernelGenerator, transposed: bool) -> Sites:
    """Each input site plus each offset, where that lies on the output's grid."""
    geometry = kernel._geometry()
    if not transposed:  # An even window then lies on the other side of its site.
        padding = [span - before for span, before in zip(geometry.spans, geometry.padding, strict=True)]
        geometry = geometry._replace(padding=tuple(padding))
    extra = (0,) * inputs.dims if transposed else None
    if kernel.region_type == RegionType.HYPER_CUBE:
        return inputs.reached(geometry, extra)
    return joined([inputs.reached(line, extra).coords for line in lines_of(geometry)], inputs.batch_size)[0]


def _offsets(kernel: KernelGenerator) -> list[list[int]]:
    """In the order of a kernel's matrices, each with a batch index of 0."""
    size, _, padding, dilation = kernel._geometry()
    axes = [[j * d - p for j in range(k)] for k, p, d in zip(size, padding, dilation, strict=True)]
    if kernel.region_type == RegionType.HYPER_CUBE:
        return [[0, *offset[::-1]] for offset in itertools.product(*axes)]
    offsets = [[0] * (1 + len(axes))]
    for axis, line in enumerate(axes[::-1], 1):
        arms = line[len(line) // 2 + 1 :] + line[: len(line) // 2]
        offsets += [[step * (at == axis) for at in range(1 + len(axes))] for step in arms]
    return offsets


_mode = SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
_shared: CoordinateManager | None = None


def set_sparse_tensor_operation_mode(operation_mode: SparseTensorOperationMode) -> None:
    global _mode
    _mode = SparseTensorOperationMode(operation_mode)


def sparse_tensor_operation_mode() -> SparseTensorOperationMode:
    return _mode


def global_coordinate_manager() -> CoordinateManager | None:
    return _shared


def set_global_coordinate_manager(coordinate_manager: CoordinateManager | None) -> None:
    global _shared
    _shared = coordinate_manager


def clear_global_coordinate_manager() -> None:
    set_global_coordinate_manager(None)


def _default_manager(dims: int) -> CoordinateManager:
    if _mode == SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER:
        return CoordinateManager(dims)
    set_global_coordinate_manager(manager := _shared or CoordinateManager(dims))
    return manager

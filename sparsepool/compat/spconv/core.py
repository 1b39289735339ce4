"""spconv's tensor, and what it remembers under each `indice_key`."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsepool.compat.spconv._indices import Indices
from sparsepool.functional.active_pooling import merged
from sparsepool.kernels.padding import shown
from sparsepool.kernels.tables import Geometry
from sparsepool.kernels.tracing import tracing, uses_sites
from sparsepool.rules.sites import Sites
from sparsepool.tensor import Parts, SparseTensor, check_features, on_sites


class ConvAlgo(enum.Enum):
    """Accepted wherever spconv takes it, and ignored."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2


@dataclass(eq=False, repr=False)
class IndiceData:
    """The layer that first had a key: its geometry, and the sites before and after it."""

    _geometry: Geometry
    _transposed: bool
    _source: Sites
    _target: Sites
    _source_indices: Indices
    _target_indices: Indices
    is_subm: bool

    indices = property(lambda self: self._source_indices.tensor())
    out_indices = property(lambda self: self._target_indices.tensor())
    spatial_shape = property(lambda self: _as_list(shown(self._source.spatial_shape)))
    out_spatial_shape = property(lambda self: _as_list(shown(self._target.spatial_shape)))
    ksize = property(lambda self: list(self._geometry.size))
    stride = property(lambda self: list(self._geometry.stride))
    padding = property(lambda self: list(self._geometry.padding))
    dilation = property(lambda self: list(self._geometry.dilation))


def _as_int(size: Any) -> Any:
    """In a traced program a size stays a symbol, so that it may differ at each call."""
    if tracing() and isinstance(size, int | torch.SymInt | Tensor):
        return size.item() if isinstance(size, Tensor) else size
    return int(size)


def _as_list(spatial_shape: Any) -> Any:
    return None if spatial_shape is None else list(spatial_shape)


_PARTS = (
    "_indices",
    "batch_size",
    "indice_dict",
    "grid",
    "voxel_num",
    "benchmark",
    "force_algo",
    "benchmark_record",
)


_NOT_AMONG_OTHERS = {"_features", "_indices", "_shape", "batch_size", "indice_dict", "grid"}


class SparseConvTensor:
    """Features `[N, C]` on `indices`, integers `[N, 1 + D]` with the batch index first.

    The parts may be edited, and may disagree until a layer takes the tensor. Rows may share a site.
    A `spatial_shape` of None is a grid without edges, where indices may be negative.
    The arguments after `batch_size` have no effect, except for `indice_dict`.
    """

    thrust_allocator = int8_scale = _timer = None

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Sequence[int] | None,
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Any, IndiceData] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: ConvAlgo | None = None,
    ) -> None:
        self._features, self._indices = features, Indices(indices)
        self._shape: Any = None if spatial_shape is None else [_as_int(cells) for cells in spatial_shape]
        self.batch_size = _as_int(batch_size)
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.grid: Tensor | None = torch.empty(0) if grid is None else grid
        self.voxel_num, self.benchmark, self.force_algo = voxel_num, benchmark, force_algo
        self.benchmark_record: dict[str, Any] = {}

    @classmethod
    def from_dense(cls, x: Tensor) -> "SparseConvTensor":
        """The sites of `[B, *spatial_shape, C]` where any channel is not 0."""
        sparse = SparseTensor.from_dense(x.movedim(-1, 1))
        return cls(sparse.features, sparse.coords, sparse.spatial_shape, sparse.batch_size)

    @property
    def features(self) -> Tensor:
        return self._features

    @features.setter
    def features(self, features: Tensor) -> None:
        self._features = features

    @property
    def indices(self) -> Tensor:
        return self._indices.tensor()

    @indices.setter
    def indices(self, indices: Tensor) -> None:
        self._indices = Indices(indices)

    @property
    def spatial_shape(self) -> Any:
        return shown(self._shape)

    @spatial_shape.setter
    def spatial_shape(self, spatial_shape: Any) -> None:
        self._shape = spatial_shape

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Version 0.1 pickled the shape under its public name."""
        vars(self).update(
            {"_shape" if name == "spatial_shape" else name: value for name, value in state.items()}
        )

    @property
    def spatial_size(self) -> int:
        return math.prod(self.spatial_shape)

    @property
    def is_quantized(self) -> bool:
        return self._features.is_quantized

    def q_scale(self) -> float:
        if not self.is_quantized:
            raise ValueError(f"features are {self._features.dtype}; only quantized ones have a scale.")
        return self._features.q_scale()

    def dequantize(self) -> "SparseConvTensor":
        return self.replace_feature(self._features.dequantize())

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        """Other features with the same indices, keys and tables."""
        other = object.__new__(SparseConvTensor)
        if torch.compiler.is_dynamo_compiling():  # It can neither list nor replace a `__dict__`.
            for name in _PARTS:
                setattr(other, name, getattr(self, name))
        else:
            other.__dict__ = self.__dict__.copy()
        other._features, other._shape = feature, _as_list(self._shape)
        return other

    def shadow_copy(self) -> "SparseConvTensor":
        return self.replace_feature(self._features)

    def select_by_index(self, valid_indices: Tensor) -> "SparseConvTensor":
        """Some of the rows, without the keys."""
        other = self.replace_feature(self._features[valid_indices])
        other.indices, other.indice_dict = self.indices[valid_indices], {}
        return other

    def find_indice_pair(self, key: Any) -> IndiceData | None:
        return self.indice_dict.get(key)

    @uses_sites
    def dense(self, channels_first: bool = True) -> Tensor:
        """`[B, C, *spatial_shape]`, or with the channels last. A repeated site shows its last row."""
        x = checked(self)
        if x._sites.may_repeat:
            sites, groups = x._sites.distinct()
            x = on_sites(merged(x.features, groups, "last"), sites)
        return x.dense() if channels_first else x.dense().movedim(1, -1).contiguous()

    def minus(self) -> "SparseConvTensor":
        return self.replace_feature(-self._features)

    def __add__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        if not isinstance(other, SparseConvTensor | Tensor):
            return NotImplemented
        return self.replace_feature(self._features + (other if isinstance(other, Tensor) else other.features))

    __radd__ = __iadd__ = __add__

    def _parts(self) -> Parts:
        steps = self.indice_dict.values()
        sites = (
            checked(self)._sites,
            *[end.current() for step in steps for end in (step._source, step._target)],
        )
        keys = [
            (key, step._geometry, step._transposed, step.is_subm) for key, step in self.indice_dict.items()
        ]
        others = {name: value for name, value in vars(self).items() if name not in _NOT_AMONG_OTHERS}
        return Parts(self._features, sites, tuple(keys), others)

    @staticmethod
    def _from_parts(parts: Parts) -> "SparseConvTensor":
        indices, (sites, *ends) = {each: Indices(None, each) for each in parts.sites}, parts.sites
        x = SparseConvTensor(parts.features, sites.coords, sites.spatial_shape, sites.batch_size)
        vars(x).update(parts.others, _indices=indices[sites])
        keys: Any = parts.layout
        for (key, geometry, transposed, is_subm), source, target in zip(
            keys, ends[::2], ends[1::2], strict=True
        ):
            x.indice_dict[key] = IndiceData(
                geometry, transposed, source, target, indices[source], indices[target], is_subm
            )
        return x

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self._features.shape}]"


def checked(x: SparseConvTensor, likely: Sites | None = None) -> SparseTensor:
    """What `x` holds now, once its parts are seen to agree. It may repeat a site."""
    check_tensor(x)
    sites = x._indices.read(x._shape, x.batch_size, likely)
    check_features(x._features, sites.coords)
    return on_sites(x._features, sites)


def check_tensor(x: SparseConvTensor) -> None:
    if not isinstance(x, SparseConvTensor):
        kind = type(x)
        raise TypeError(f"input is a {kind.__module__}.{kind.__name__}; expected a SparseConvTensor.")

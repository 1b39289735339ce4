"""SparseTensor: a row of features on each active site."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sparsepool.checks import FLOATS, check_channels, check_floats, check_size, check_tensor
from sparsepool.kernels.padding import shown
from sparsepool.kernels.sites import check_equal_sites, true_places
from sparsepool.kernels.tracing import differ, tracing, uses_sites
from sparsepool.rules.geometry import MAX_DIMS
from sparsepool.rules.sites import Sites, Step, make_sites

# Those that torch can index, join and add.
_TYPES = FLOATS | {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}


def _check_type(name: str, value: Any) -> None:
    if check_tensor(name, value).dtype not in _TYPES:
        raise TypeError(
            f"{name} is {value.dtype}; expected floats of 16 to 64 bits, signed integers, uint8 or bool."
        )


def check_features(features: Tensor, coords: Tensor) -> None:
    if not isinstance(features, Tensor) or features.layout != torch.strided or features.dtype not in _TYPES:
        _check_type("features", features)
    shape = features.shape
    if len(shape) != 2 or differ((shape[0],), (coords.shape[0],)):
        raise ValueError(f"features must be [{coords.shape[0]}, channels], a row a site; got {list(shape)}.")
    check_channels("features", shape[1])
    if features.device != coords.device:
        raise ValueError(f"features are on {features.device} and coords on {coords.device}; move one.")


class Parts(NamedTuple):
    """A sparse tensor, ours or a stand-in's, as `graphed` has it from `_parts` and for `_from_parts`."""

    features: Tensor
    sites: tuple[Sites, ...]  # Its own, and then all others that it remembers.
    layout: Hashable  # All else that it holds, if that is neither in `others` nor in `owner`.
    others: Any = None  # Further tensors and numbers.
    owner: Any = None  # What the tensors of one input share, such as a manager. For None, one is made.


# A dataclass, because DistributedDataParallel looks for tensors inside those and inside no other class.
@dataclass(init=False, repr=False, eq=False)
class SparseTensor:
    """Features `[N, C]` on the sites `coords`, integers `[N, 1 + D]` with the batch index first.

    With `spatial_shape`, sites lie in `[0, shape)`. Without it the grid has no edges, and coordinates may be
    negative. `coords` is copied and checked with one host read, which `check=False` with a `batch_size`
    skips: wrong coordinates then give wrong numbers, but never a stray memory access.
    """

    features: Tensor
    _sites: Sites
    _steps: tuple[Step, ...]  # The way back up, for inverse layers.

    @uses_sites
    def __init__(
        self,
        features: Tensor,
        coords: Tensor,
        spatial_shape: Sequence[int] | None = None,
        batch_size: int | None = None,
        *,
        check: bool = True,
    ) -> None:
        self._sites = make_sites(coords, spatial_shape, batch_size, check=check)
        self._steps = ()
        self.features = features

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "features":
            check_features(value, self._sites.coords)
        object.__setattr__(self, name, value)

    @property
    def coords(self) -> Tensor:
        """int32 `[N, 1 + D]`. A write to them moves every tensor on these sites."""
        return self._sites.hand_out()

    @property
    def spatial_shape(self) -> tuple[int, ...] | None:
        return shown(self._sites.spatial_shape)

    @property
    def batch_size(self) -> int:
        return self._sites.batch_size

    def with_features(self, features: Tensor) -> "SparseTensor":
        """Other features on the same sites, with the same cached tables."""
        sites = self._sites
        check_features(features, sites.coords)
        return on_sites(features, sites, self._steps)

    def to(self, *args: Any, **kwargs: Any) -> "SparseTensor":
        """As `Tensor.to` for the features. The sites follow them to their device."""
        features = self.features.to(*args, **kwargs)
        if features.device == self._sites.coords.device:
            return on_sites(features, self._sites, self._steps)
        non_blocking = kwargs.get("non_blocking", any(arg is True for arg in args))
        return self._moved(features, lambda coords: coords.to(features.device, non_blocking=non_blocking))

    def pin_memory(self) -> "SparseTensor":
        """A copy in page-locked memory, as DataLoader makes with `pin_memory=True`."""
        return self._moved(self.features.pin_memory(), Tensor.pin_memory)

    @uses_sites
    def _moved(self, features: Tensor, move: Callable[[Tensor], Tensor]) -> "SparseTensor":
        steps = tuple([Step(geometry, sites.on(move(sites.coords))) for geometry, sites in self._steps])
        return on_sites(features, self._sites.on(move(self._sites.coords)), steps)

    def __add__(self, other: "SparseTensor") -> "SparseTensor":
        if not isinstance(other, SparseTensor):
            return NotImplemented
        theirs = features_on("the operands of +", self._sites, other)
        if self.features.shape[1] != theirs.shape[1]:
            channels = f"{self.features.shape[1]} and {other.features.shape[1]}"
            raise ValueError(f"the operands of + must have equal channel counts, got {channels}.")
        return on_sites(self.features + theirs, self._sites, self._steps)

    @uses_sites
    def dense(self) -> Tensor:
        """`[B, C, *spatial_shape]`, with 0 where no site is active."""
        if self.spatial_shape is None:
            raise ValueError("dense() needs a spatial_shape, and this tensor's grid has no edges.")
        return self._sites.current().dense(self.features)

    @staticmethod
    def from_dense(t: Tensor) -> "SparseTensor":
        """The sites of `[B, C, *spatial_shape]` where any channel is not 0."""
        _check_type("t", t)
        if not 3 <= t.dim() <= 2 + MAX_DIMS:
            raise ValueError(f"t must be [B, C, *shape] with 1 to {MAX_DIMS} axes, got {list(t.shape)}.")
        coords = true_places((t != 0).any(1))
        return SparseTensor(t.movedim(1, -1)[coords.unbind(1)], coords, t.shape[2:], t.shape[0], check=False)

    def _parts(self) -> Parts:
        sites = self._sites.current(), *[step.sites.current() for step in self._steps]
        return Parts(self.features, sites, tuple([step.geometry for step in self._steps]))

    @staticmethod
    def _from_parts(parts: Parts) -> "SparseTensor":
        geometries: Any = parts.layout
        return on_sites(parts.features, parts.sites[0], tuple(map(Step, geometries, parts.sites[1:])))

    def __repr__(self) -> str:
        rows, channels = self.features.shape
        return (
            f"SparseTensor(sites={rows}, channels={channels}, spatial_shape={self.spatial_shape}, "
            f"batch_size={self.batch_size}, dtype={self.features.dtype}, device='{self.features.device}')"
        )


def on_sites(features: Tensor, sites: Sites, steps: tuple[Step, ...] = ()) -> SparseTensor:
    """A tensor from parts that are known to fit."""
    x = object.__new__(SparseTensor)
    if is_dynamo_compiling():
        x._sites, x._steps = sites, steps
        object.__setattr__(x, "features", features)
    else:
        parts = x.__dict__
        parts["features"], parts["_sites"], parts["_steps"] = features, sites, steps
    return x


def check_sparse(name: str, x: SparseTensor) -> None:
    if not isinstance(x, SparseTensor):
        raise TypeError(f"{name} must be a SparseTensor, got {type(x).__name__}.")


def features_of(name: str, value: Any) -> Tensor:
    """A sparse tensor's floating-point features, or a plain tensor itself."""
    return check_floats(name, value.features if isinstance(value, SparseTensor) else value)


def features_on(name: str, sites: Sites, x: SparseTensor) -> Tensor:
    """The features of `x`, once it is seen to lie on `sites`, row for row."""
    ours, theirs = sites.coords, x._sites.coords
    if ours is theirs:
        return x.features
    if ours.device != theirs.device:
        raise ValueError(f"{name} must be on one device, got {ours.device} and {theirs.device}.")
    fault = name + " must have equal coords, row for row; got different ones, {} and {}."
    zero = check_equal_sites(ours, theirs, fault)
    if not tracing():
        return x.features
    # This ties the result to the check, and gives it the other's symbol for its count of rows.
    return x.features.index_select(0, torch.arange(ours.shape[0], device=ours.device) + zero)


def _check_tensors(tensors: Sequence[SparseTensor]) -> None:
    if not isinstance(tensors, Sequence):
        raise TypeError(f"tensors must be a list of SparseTensors, got {type(tensors).__name__}.")
    if not tensors:
        raise ValueError("tensors must hold at least one SparseTensor, got none.")
    for x in tensors:
        check_sparse("each of tensors", x)


def cat(tensors: Sequence[SparseTensor]) -> SparseTensor:
    """Join the channels of tensors on the same sites."""
    _check_tensors(tensors)
    first = tensors[0]
    parts = [features_on("tensors", first._sites, x) for x in tensors]
    return on_sites(torch.cat(parts, dim=1), first._sites, first._steps)


@uses_sites
def collate(tensors: Sequence[SparseTensor]) -> SparseTensor:
    """Join the samples of tensors into one batch, in order. Its grid is the least that holds theirs."""
    _check_tensors(tensors)
    kinds = {
        (x._sites.dims, x.features.shape[1], str(x.features.device), bool(x.spatial_shape)) for x in tensors
    }
    if len(kinds) > 1:
        raise ValueError(
            f"tensors must agree in (axes, channels, device, bounded grid), got {sorted(kinds)}."
        )
    check_size("the joined batch_size", sum([x.batch_size for x in tensors]), 1)
    parts, batch_size, shape = [], 0, tensors[0].spatial_shape
    for x in tensors:
        # A batch index that was edited out of range would pass for another tensor's.
        coords = x._sites.current().checked_coords()
        parts.append(torch.cat([coords[:, :1] + batch_size, coords[:, 1:]], dim=1))
        batch_size = batch_size + x.batch_size
        shape = shape and tuple([max(*pair) for pair in zip(shape, x.spatial_shape or (), strict=True)])
    return on_sites(torch.cat([x.features for x in tensors]), Sites(torch.cat(parts), shape, batch_size))

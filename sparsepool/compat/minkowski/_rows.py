"""What a sparse tensor and a field share: rows of features under a manager's key."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from sparsepool.checks import check_tensor
from sparsepool.compat.minkowski._deferred import Hidden, may_defer, pays
from sparsepool.compat.minkowski.keys import CoordinateMapKey
from sparsepool.compat.minkowski.manager import CoordinateManager, _default_manager
from sparsepool.compat.minkowski.options import SparseTensorQuantizationMode
from sparsepool.tensor import check_features

Self = TypeVar("Self", bound="Rows")
_REDUCTIONS = ("first", "mean", "sum", "first", "max")


def reduction_of(mode: SparseTensorQuantizationMode) -> str:
    if not isinstance(mode, SparseTensorQuantizationMode):  # Torch 2.11's compiler cannot follow this call.
        mode = SparseTensorQuantizationMode(mode)
    if mode == SparseTensorQuantizationMode.SPLAT_LINEAR_INTERPOLATION:
        raise NotImplementedError(f"quantization_mode {mode} is not supported; call TensorField.splat().")
    return _REDUCTIONS[mode.value]


def _binary(function: Callable[[Any, Any], Tensor]) -> Callable[[Any, Any], Any]:
    return lambda self, other: self._combined(other, function)


def _in_place(function: Callable[[Any, Any], Tensor]) -> Callable[[Any, Any], Any]:
    def apply(self: "Rows", other: Any) -> "Rows":
        self._F = function(self._F, self._aligned(other) if isinstance(other, Rows) else other)
        return self

    return apply


def _sum(add: Callable[[Any, Any], Any], in_place: bool) -> Callable[[Any, Any], Any]:
    def apply(self: "Rows", other: Any) -> "Rows":
        ours, theirs = self._still_hidden(), other._still_hidden() if isinstance(other, Rows) else None
        is_aligned = (
            ours
            and theirs
            and other._manager is self._manager
            and (other._key is self._key or other._key == self._key)
        )
        if ours and theirs and is_aligned and (total := ours.add(theirs, in_place)):
            return self if in_place else self._like(total)
        return add(self, other)

    return apply


class _HandedOut:
    """Stands for the features of a layer's output that has `_hidden` in their place."""

    def __get__(self, rows: Any, _: Any = None) -> Any:
        return self if rows is None else rows._hidden.hand_out()


# A dataclass, because DistributedDataParallel looks for tensors inside those and inside no other class.
@dataclass(init=False, repr=False, eq=False)
class Rows:
    _key: CoordinateMapKey
    _manager: CoordinateManager
    _F: Tensor = _HandedOut()  # type: ignore[assignment]
    quantization_mode: SparseTensorQuantizationMode = SparseTensorQuantizationMode.RANDOM_SUBSAMPLE
    _C: Tensor | None = None  # A copy, so a write to it moves no site.
    _hidden = cast(Hidden | None, None)  # No field: it has no annotation.

    def _begin(
        self, features: Tensor, coordinates: Tensor | None, key: Any, manager: Any, device: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Check a constructor's arguments and take the manager. Gives the tensors on their device."""
        if (coordinates is None) == (key is None) or (key is not None and manager is None):
            raise ValueError("give either coordinates, or a key together with its coordinate_manager.")
        if not isinstance(manager, CoordinateManager | None):
            raise TypeError(
                f"coordinate_manager is a {type(manager).__name__}; expected a CoordinateManager."
            )
        features = check_tensor("features", features).to(device)
        if coordinates is not None:
            coordinates = check_tensor("coordinates", coordinates).to(device)
            if coordinates.ndim != 2:
                raise ValueError(f"coordinates are {list(coordinates.shape)}; expected [N, 1 + D].")
            check_features(features, coordinates)
            manager = manager or _default_manager(coordinates.shape[1] - 1)
        self._key, self._manager = key, manager
        return features, coordinates

    def _like(self: Self, features: Tensor | Hidden, key: CoordinateMapKey | None = None) -> Self:
        """A tensor of the same kind and manager, from features that are known to fit."""
        other = object.__new__(type(self))
        if type(features) is Hidden:
            other._hidden = features
        else:
            other._F = features  # type: ignore[assignment]
        other._key, other._manager = key or self._key, self._manager
        other.quantization_mode = self.quantization_mode
        return other

    def _still_hidden(self) -> Hidden | None:
        """None unless work on the features may wait."""
        hidden = self._hidden
        if hidden is None or hidden.is_out or not may_defer(hidden.gpu) or "_F" in vars(self):
            return None
        return hidden

    def _read(self) -> Tensor:
        """The features, for a layer that neither writes to them nor returns them."""
        return self._F if (hidden := self._still_hidden()) is None else hidden.read()

    def _output(self: Self, features: Tensor, key: CoordinateMapKey) -> Self:
        """As `_like`, for features that nobody else has."""
        gpu = features.get_device()
        waits = may_defer(gpu) and pays(gpu, *features.shape)
        return self._like(Hidden(features, gpu) if waits else features, key)

    def _rectified(self: Self, inplace: bool = False) -> Self:
        if (hidden := self._still_hidden()) and hidden.awaits_norm:
            return self._like(hidden.rectified(inplace))
        return self._like(torch.nn.functional.relu(self._F, inplace))

    def _check_manager(self, other: "Rows") -> None:
        if check_rows(other)._manager is not self._manager:
            raise ValueError(
                "the tensors have different coordinate managers. Build the second with "
                "coordinate_manager=first.coordinate_manager."
            )

    def _aligned(self, other: "Rows") -> Tensor:
        """The features of a tensor on the same rows."""
        return self._check_rows_of(other)._F

    def _check_rows_of(self, other: "Rows") -> "Rows":
        self._check_manager(other)
        if other._key != self._key:
            raise ValueError(
                f"the tensors must have the same coordinate_map_key, got {self._key} and {other._key}. "
                "`+` and MinkowskiUnion join different sites."
            )
        return other

    def _combined(self: Self, other: Any, function: Callable[[Any, Any], Tensor]) -> Self:
        return self._like(function(self._F, self._aligned(other) if isinstance(other, Rows) else other))

    def _get_coordinates(self) -> Tensor:
        raise NotImplementedError

    @property
    def coordinates(self) -> Tensor:
        if self._C is None:
            self._C = self._get_coordinates()
        return self._C

    C = coordinates
    F = features = property(lambda self: self._F)
    coordinate_manager = property(lambda self: self._manager)
    coordinate_key = property(lambda self: self._key)
    tensor_stride = property(lambda self: self._key.get_tensor_stride())
    D = dimension = _D = property(lambda self: self._manager.D)
    shape = property(lambda self: self._F.shape)
    device = property(lambda self: self._F.device)
    dtype = property(lambda self: self._F.dtype)
    requires_grad = property(lambda self: self._F.requires_grad)

    @property
    def decomposition_permutations(self) -> list[Tensor]:
        """The rows of each sample, ascending."""
        if "_batch_rows" not in self.__dict__:
            self._batch_rows = self._manager.origin_map(self._key)[1]
        return self._batch_rows

    _batchwise_row_indices = decomposition_permutations

    @property
    def decomposed_coordinates(self) -> list[Tensor]:
        return [self.C[rows, 1:] for rows in self.decomposition_permutations]

    @property
    def decomposed_features(self) -> list[Tensor]:
        return [self._F[rows] for rows in self.decomposition_permutations]

    @property
    def decomposed_coordinates_and_features(self) -> tuple[list[Tensor], list[Tensor]]:
        return self.decomposed_coordinates, self.decomposed_features

    def coordinates_at(self, batch_index: int) -> Tensor:
        return self.C[self.decomposition_permutations[batch_index], 1:]

    def features_at(self, batch_index: int) -> Tensor:
        return self._F[self.decomposition_permutations[batch_index]]

    def coordinates_and_features_at(self, batch_index: int) -> tuple[Tensor, Tensor]:
        return self.coordinates_at(batch_index), self.features_at(batch_index)

    def _set(self: Self, features: Tensor) -> Self:
        self._F = features
        return self

    # As in MinkowskiEngine, these four change the tensor itself.
    def requires_grad_(self: Self, requires_grad: bool = True) -> Self:
        return self._set(self._F.requires_grad_(requires_grad))

    def detach(self: Self) -> Self:
        return self._set(self._F.detach())

    def float(self: Self) -> Self:
        return self._set(self._F.float())

    def double(self: Self) -> Self:
        return self._set(self._F.double())

    def size(self) -> torch.Size:
        return self._F.shape

    def get_device(self) -> int:
        return self._F.get_device()

    def __len__(self) -> int:
        return self._F.shape[0]

    __add__, __iadd__ = _sum(_binary(operator.add), False), _sum(_in_place(operator.iadd), True)
    __sub__, __isub__ = _binary(operator.sub), _in_place(operator.isub)
    __mul__, __imul__ = _binary(operator.mul), _in_place(operator.imul)
    __truediv__ = _binary(operator.truediv)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(coordinates={self.C}, features={self._F}, key={self._key})"


def check_rows(input: Any, kind: type[Rows] = Rows) -> Any:
    if not isinstance(input, kind):
        wanted = "SparseTensor or TensorField" if kind is Rows else kind.__name__
        found = f"{type(input).__module__}.{type(input).__name__}"
        raise TypeError(f"input is a {found}; expected a {wanted} of the MinkowskiEngine stand-in.")
    return input

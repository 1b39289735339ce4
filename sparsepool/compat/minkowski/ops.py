"""Joining tensors, changing their sites, and going to and from dense arrays."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparsepool.checks import check_tensor
from sparsepool.compat.minkowski._rows import Rows, check_rows
from sparsepool.compat.minkowski.network import MinkowskiModuleBase
from sparsepool.compat.minkowski.tensor import SparseTensor, TensorField
from sparsepool.functional.selection import prune
from sparsepool.tensor import on_sites


def _parts(tensors: Sequence[Any]) -> tuple[Any, list[Tensor]]:
    """The first of some tensors, given one by one or in a list, and the features of all, to be read."""
    if len(tensors) == 1 and isinstance(tensors[0], list | tuple):
        tensors = tensors[0]
    if not tensors:
        raise ValueError("expected at least one tensor, got none.")
    first = check_rows(tensors[0])
    return first, [first._check_rows_of(x)._read() for x in tensors]


def cat(*sparse_tensors: Any) -> Any:
    """Join the channels of tensors with one key."""
    first, parts = _parts(sparse_tensors)
    return first._output(torch.cat(parts, dim=1), first._key)


def sum(*sparse_tensors: Any) -> Any:
    first, parts = _parts(sparse_tensors)
    return first._like(functools.reduce(torch.add, parts) if len(parts) > 1 else first._F)


def mean(*sparse_tensors: Any) -> Any:
    first, parts = _parts(sparse_tensors)
    return first._like(torch.stack(parts).mean(0))


def var(*sparse_tensors: Any) -> Any:
    first, parts = _parts(sparse_tensors)
    return first._like(torch.stack(parts).var(0, correction=0))


class MinkowskiStackCat(nn.Sequential):
    """Gives each of its modules the same input, and joins the outputs."""

    _join = staticmethod(cat)

    def forward(self, x: Any) -> Any:
        return self._join([module(x) for module in self])


class MinkowskiStackSum(MinkowskiStackCat):
    _join = staticmethod(sum)


class MinkowskiStackMean(MinkowskiStackCat):
    _join = staticmethod(mean)


class MinkowskiStackVar(MinkowskiStackCat):
    _join = staticmethod(var)


class MinkowskiPruning(MinkowskiModuleBase):
    """The rows where `mask` is true, in their order, under a new key."""

    def forward(self, input: SparseTensor, mask: Tensor) -> SparseTensor:
        manager, features = check_rows(input, SparseTensor)._manager, input._F
        x = on_sites(features, manager._sites(input._key))
        kept = prune(x, check_tensor("mask", mask).to(features.device))
        return input._like(kept.features, manager._add_apart(kept._sites, input._key.stride, "pruned"))


class MinkowskiUnion(nn.Module):
    """The sum of tensors of one manager and stride, on every site that any has."""

    def forward(self, *inputs: SparseTensor) -> SparseTensor:
        return functools.reduce(lambda x, y: x + y, [check_rows(x, SparseTensor) for x in inputs])


class MinkowskiInterpolation(MinkowskiModuleBase):
    def __init__(self, return_kernel_map: bool = False, return_weights: bool = False) -> None:
        super().__init__()
        if return_kernel_map or return_weights:
            raise NotImplementedError("return_kernel_map and return_weights are not supported.")

    def forward(self, input: SparseTensor, tfield: Tensor) -> Tensor:
        return check_rows(input, SparseTensor).features_at_coordinates(tfield)


def dense_coordinates(shape: Sequence[int]) -> Tensor:
    """Every site of an array `[B, C, *cells]`."""
    return torch.cartesian_prod(*(torch.arange(size, dtype=torch.int32) for size in (shape[0], *shape[2:])))


def to_sparse(
    x: Tensor, format: str | None = None, coordinates: Any = None, device: Any = None
) -> SparseTensor:
    """The sites where any channel is not 0. `format` names the axes, by default as in "BCXX"."""
    axes = check_tensor("x", x).ndim
    if format is not None and (len(format) != axes or format[0] != "B" or format.count("C") != 1):
        raise ValueError(
            f"format is {format!r}; expected {axes} letters: B first, one C, and X for the rest."
        )
    x = x.movedim(1 if format is None else format.index("C"), -1)
    sites = (x != 0).any(-1).nonzero()
    return SparseTensor(x[sites.unbind(1)], sites, device=device)


def to_sparse_all(dense_tensor: Tensor, coordinates: Tensor | None = None) -> SparseTensor:
    rows = check_tensor("dense_tensor", dense_tensor).movedim(1, -1).flatten(0, -2)
    sites = dense_coordinates(dense_tensor.shape) if coordinates is None else coordinates
    return SparseTensor(rows, sites, device=rows.device)


class MinkowskiToSparseTensor(MinkowskiModuleBase):
    """From a field or an array. As in MinkowskiEngine, zeros are removed only if `coordinates` is given."""

    def __init__(self, remove_zeros: bool = True, coordinates: Tensor | None = None) -> None:
        super().__init__()
        self.remove_zeros, self.coordinates = remove_zeros, coordinates

    def forward(self, input: TensorField | Tensor) -> SparseTensor:
        if isinstance(input, TensorField):
            return input.sparse()
        if self.remove_zeros and self.coordinates is not None:
            return to_sparse(input)
        return to_sparse_all(input, self.coordinates)


class MinkowskiToDenseTensor(MinkowskiModuleBase):
    def __init__(self, shape: Sequence[int] | None = None) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, input: SparseTensor) -> Tensor:
        return check_rows(input, SparseTensor).dense(self.shape)[0]


class MinkowskiToFeature(MinkowskiModuleBase):
    def forward(self, x: Rows) -> Tensor:
        return check_rows(x)._F

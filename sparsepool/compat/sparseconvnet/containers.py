"""SparseConvNet's containers. Their children are numbered by position, and so are a checkpoint's keys."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparsepool.compat.sparseconvnet.tensor import SparseConvNetTensor, _axes, _check


class _KeepsSize(nn.Module):
    def input_spatial_size(self, out_size: Tensor) -> Tensor:
        """The spatial size of the input that gives an output of `out_size`."""
        return out_size


class Identity(_KeepsSize):
    def forward(self, input: Any) -> Any:
        return input


class _Chain(nn.Sequential):
    def add(self, module: nn.Module) -> Any:
        return self.append(module)


class Sequential(_Chain):
    def input_spatial_size(self, out_size: Tensor) -> Tensor:
        layers: list[Any] = list(self)
        for layer in reversed(layers):
            out_size = layer.input_spatial_size(out_size)
        return out_size

    def __add__(self, other: Any) -> "Sequential":
        return Sequential(*self, *other)


class ConcatTable(_Chain):
    """Gives each child the same input, and lists the outputs."""

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for module in self]

    def input_spatial_size(self, out_size: Tensor) -> Tensor:
        first: Any = self[0]
        return first.input_spatial_size(out_size)


def _features(input: Sequence[SparseConvNetTensor]) -> list[Tensor]:
    """Those of tensors on the same sites."""
    first = _check(input[0])
    for x in map(_check, input[1:]):
        if _axes(x.spatial_size) != _axes(first.spatial_size) or not (
            x.metadata is first.metadata or x.get_spatial_locations().equal(first.get_spatial_locations())
        ):
            raise ValueError("the tensors must have the same spatial_size and the same sites, row for row.")
    return [x.features for x in input]


def concatenate_feature_planes(input: Sequence[SparseConvNetTensor]) -> SparseConvNetTensor:
    return input[0]._like(torch.cat(_features(input), dim=1))


def add_feature_planes(input: Sequence[SparseConvNetTensor]) -> SparseConvNetTensor:
    return input[0]._like(functools.reduce(torch.add, _features(input)))


class JoinTable(_KeepsSize):
    def forward(self, input: Sequence[SparseConvNetTensor]) -> SparseConvNetTensor:
        return concatenate_feature_planes(input)


class AddTable(_KeepsSize):
    def forward(self, input: Sequence[SparseConvNetTensor]) -> SparseConvNetTensor:
        return add_feature_planes(input)

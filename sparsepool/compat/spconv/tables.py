"""spconv's modules that branch into a list of tensors, or join one."""

import functools
from typing import Any

from torch import nn

from sparsepool.compat.spconv.core import SparseConvTensor
from sparsepool.compat.spconv.functional import operands, sparse_add
from sparsepool.compat.spconv.modules import SparseModule
from sparsepool.tensor import SparseTensor, cat


class ConcatTable(SparseModule):
    """Hands its input to each module that was added, and lists their results."""

    def add(self, module: nn.Module) -> "ConcatTable":
        self.add_module(str(len(self._modules)), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for module in self._modules.values() if module is not None]

    def input_spatial_size(self, out_size: Any) -> Any:
        first: Any = self._modules["0"]
        return first.input_spatial_size(out_size)


class _Join(SparseModule):
    def input_spatial_size(self, out_size: Any) -> Any:
        return out_size


class JoinTable(_Join):
    """Joins the channels of tensors with equal indices."""

    def forward(self, input: list[SparseConvTensor]) -> SparseConvTensor:
        joined = cat(operands(input, summed=False))
        return input[0].replace_feature(joined.features)


class AddTable(_Join):
    """Sums tensors with equal indices."""

    def forward(self, input: list[SparseConvTensor]) -> SparseConvTensor:
        total = functools.reduce(SparseTensor.__add__, operands(input, summed=True))
        return input[0].replace_feature(total.features)


class AddTableMisaligned(_Join):
    """Sums tensors on any sites of one grid."""

    def forward(self, input: list[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)

"""spconv's base class and containers."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from sparsepool.compat.spconv.core import SparseConvTensor
from sparsepool.nn import fusion
from sparsepool.nn.batch_norm import ConvertedNorm

# The convolutions add themselves. A subclass may have a forward of its own, which fusing would skip.
FUSIBLE: set[type] = set()


class SparseModule(nn.Module):
    """Subclass it so that `SparseSequential` hands your module the tensor, and not just its features."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name, self._sparse_unique_name = name, ""


class _OnFeatures(nn.Module):
    def forward(self, input: SparseConvTensor | Tensor) -> Any:
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(super().forward(input.features))
        return super().forward(input)


class _ConvertedNorm(_OnFeatures, ConvertedNorm):
    """What `SyncBatchNorm.convert` makes of the two below."""


class SparseBatchNorm(_OnFeatures, nn.BatchNorm1d):
    """Torch's layer, for sparse tensors too."""

    _synchronised = _ConvertedNorm


class SparseSyncBatchNorm(_OnFeatures, nn.SyncBatchNorm):
    """Torch's layer, for sparse tensors too."""

    _synchronised = _ConvertedNorm


class SparseReLU(_OnFeatures, nn.ReLU):
    """Torch's layer, for sparse tensors too."""


class SparseIdentity(_OnFeatures, nn.Identity):
    """Torch's layer, for sparse tensors too."""


class ToDense(SparseModule):
    def forward(self, x: SparseConvTensor) -> Tensor:
        return x.dense()


class RemoveGrid(SparseModule):
    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x.grid = None
        return x


def is_spconv_module(module: Any) -> bool:
    """Whether a container hands this module the sparse tensor."""
    return isinstance(module, (SparseModule, SparseBatchNorm, SparseReLU, _ConvertedNorm))


def is_sparse_conv(module: Any) -> bool:
    return isinstance(module, tuple(FUSIBLE))


def assign_name_for_sparse_modules(module: nn.Module) -> None:
    for name, part in module.named_modules():
        if isinstance(part, SparseModule):
            part._sparse_unique_name = name


class SparseSequential(SparseModule):
    """Sparse and plain modules in a row, given in order, in an OrderedDict or by keyword.

    It fuses a convolution, torch's batch norm and a ReLU, unless one of them has a hook.
    """

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        is_named = len(args) == 1 and isinstance(args[0], OrderedDict)
        for name, module in args[0].items() if is_named else enumerate(args):
            self.add_module(str(name), module)
        for name, module in kwargs.items():
            if name in self._modules:
                raise ValueError(f"the name {name!r} is given twice.")
            self.add_module(name, module)

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __getitem__(self, idx: int) -> Any:
        return list(self)[idx]

    def add(self, module: nn.Module, name: str | None = None) -> None:
        if name is None and str(len(self)) in self._modules:
            raise KeyError(f"the name '{len(self)}' is taken; give this module another.")
        self.add_module(str(len(self)) if name is None else name, module)

    def forward(self, input: Any) -> Any:
        return fusion.run_in_order(_SPCONV, list(self._modules.values()), input)


_SPCONV = fusion.Dialect(SparseConvTensor, SparseConvTensor.replace_feature, FUSIBLE, is_spconv_module)

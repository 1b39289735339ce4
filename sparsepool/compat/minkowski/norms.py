"""MinkowskiEngine's norms, with its state keys."""

from typing import Any

import torch
from torch import nn

from sparsepool.checks import check_integer
from sparsepool.compat.minkowski._rows import check_rows
from sparsepool.compat.minkowski.network import MinkowskiModuleBase
from sparsepool.compat.minkowski.tensor import SparseTensor
from sparsepool.functional.batch_norm import apply_norm
from sparsepool.functional.instance_norm import instance_norm
from sparsepool.kernels.internals import call_quickly
from sparsepool.nn.batch_norm import SyncBatchNorm, is_plain_norm, norm_of
from sparsepool.tensor import on_sites


class MinkowskiBatchNorm(nn.Module):
    """Its state lies in `bn`. If torch's `convert_sync_batchnorm` swaps that, our kernels synchronise."""

    __call__ = call_quickly

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__()
        self.bn: nn.Module = nn.BatchNorm1d(num_features, eps, momentum, affine, track_running_stats)

    def forward(self, input: Any) -> Any:
        bn: Any  # A child is slow to read as an attribute.
        hidden, bn = check_rows(input)._still_hidden(), self._modules["bn"]
        if not is_plain_norm(bn):
            return input._like(bn(input._F))
        norm = norm_of(bn)
        if hidden and not norm.training:
            return input._like(hidden.normed(norm))
        return input._like(apply_norm(input._F, norm))


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    """One batch norm over all ranks' rows, on the CPU too."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.bn = SyncBatchNorm.convert(self.bn, process_group)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Swap each `MinkowskiBatchNorm` in `module` for one of these, with the same parameters."""
        if isinstance(module, MinkowskiBatchNorm):
            converted = cls(1).train(module.training) if type(module) is MinkowskiBatchNorm else module
            converted.bn = SyncBatchNorm.convert(module.bn, process_group)
            return converted
        for name, child in list(module._modules.items()):
            if child is not None:
                module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return module


class MinkowskiInstanceNorm(MinkowskiModuleBase):
    eps = 1e-8

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = check_integer("num_features", num_features, 1)
        self.weight = nn.Parameter(torch.ones(1, num_features))
        self.bias = nn.Parameter(torch.zeros(1, num_features))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: SparseTensor) -> SparseTensor:
        x = on_sites(check_rows(input, SparseTensor)._F, input._manager._sites(input._key))
        return input._like(instance_norm(x, self.weight.view(-1), self.bias.view(-1), self.eps).features)

    def extra_repr(self) -> str:
        return f"nchannels={self.num_features}"


class MinkowskiStableInstanceNorm(MinkowskiInstanceNorm):
    eps = 1e-6

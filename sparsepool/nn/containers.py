"""Containers that fuse a convolution with the norm, residual and ReLU after it."""

from typing import Any

import torch
from torch import Tensor, nn

from sparsepool.checks import check_module
from sparsepool.kernels.tracing import between_graphs, takes_sites
from sparsepool.nn import fusion
from sparsepool.nn.batch_norm import is_plain_norm, norm_of
from sparsepool.nn.conv import FUSIBLE, residual_on
from sparsepool.nn.module import SparseModule, is_plain
from sparsepool.tensor import SparseTensor


def _is_or_has_ours(module: nn.Module) -> bool:
    return isinstance(module, SparseModule) or any(
        isinstance(part, SparseModule) for part in module.modules()
    )


_OURS = fusion.Dialect(SparseTensor, SparseTensor.with_features, FUSIBLE, _is_or_has_ours)


class ConvBlock(SparseModule):
    """`relu(norm(conv(x)) + residual)` as one step, on `conv`'s output sites. `norm` is ours or torch's."""

    def __init__(self, conv: nn.Module, norm: nn.Module, relu: bool = True) -> None:
        super().__init__()
        self.conv, self.norm, self.relu = check_module("conv", conv), check_module("norm", norm), bool(relu)

    def forward(self, x: SparseTensor, residual: SparseTensor | None = None) -> SparseTensor:
        if torch.compiler.is_dynamo_compiling() and not takes_sites():  # As `uses_sites`, without its call.
            return between_graphs(ConvBlock.forward, self, x, residual)
        modules: Any = self._modules
        conv, norm = modules["conv"], modules["norm"]
        if is_plain(conv, FUSIBLE) and is_plain_norm(norm):
            return conv._fused(x, norm_of(norm), residual, self.relu)
        x = conv(x)
        added = None if residual is None else residual_on(x._sites, residual, x.features.shape[1])
        x = norm(x) if _is_or_has_ours(norm) else x.with_features(norm(x.features))
        features = x.features if added is None else x.features + added
        return x.with_features(features.relu() if self.relu else features)

    def extra_repr(self) -> str:
        return f"relu={self.relu}"


class Sequential(SparseModule, nn.Sequential):
    """Torch's `Sequential` for sparse and plain modules alike. It fuses convolution, norm and ReLU."""

    def forward(self, x: SparseTensor | Tensor) -> Any:
        return fusion.run_in_order(_OURS, list(self._modules.values()), x)

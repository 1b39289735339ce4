"""Containers that fuse a convolution with the norm, residual and ReLU after it."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from sparsepool.checks import check_module
from sparsepool.functional.batch_norm import apply_norm
from sparsepool.functional.conv import computed_features, convolve, kernel_size_of
from sparsepool.kernels.eager import call_eagerly, eager
from sparsepool.nn.batch_norm import TORCH_NORMS, BatchNorm, SyncBatchNorm, state_of
from sparsepool.nn.conv import FUSIBLE
from sparsepool.nn.module import SparseModule, weight_and_bias
from sparsepool.rules.sites import Sites
from sparsepool.tensor import SparseTensor, check_same_sites, check_sparse

NORMS = TORCH_NORMS | {BatchNorm, SyncBatchNorm}
RELUS = frozenset({nn.ReLU})


def is_plain(module: Any, types: Container[type]) -> bool:
    """Whether nobody could tell if we did a module's work without calling it."""
    return type(module) in types and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def _can_fuse(conv: Any, norm: Any) -> bool:
    return is_plain(conv, FUSIBLE) and conv.groups == 1 and is_plain(norm, NORMS)


def _check_residual(residual: SparseTensor, sites: Sites, channels: int) -> None:
    check_sparse("residual", residual)
    check_same_sites("residual and the convolution's output", residual._sites, sites)
    if residual.features.shape[1] != channels:
        raise ValueError(f"residual has {residual.features.shape[1]} channels; expected {channels}.")


def _fused(
    conv: Any, norm: nn.Module, x: SparseTensor, residual: SparseTensor | None, relu: bool
) -> SparseTensor:
    weight, bias = weight_and_bias(conv)
    route = conv._route(x, kernel_size_of(x, weight, 1))
    features = computed_features(x, weight)
    if residual is None:
        return convolve(features, weight, bias, route, state_of(norm), None, relu)
    _check_residual(residual, route.sites, weight.shape[0])
    if residual.features.dtype is not features.dtype:
        return _finish(convolve(features, weight, bias, route, state_of(norm)), residual, relu)
    return convolve(features, weight, bias, route, state_of(norm), residual.features.contiguous(), relu)


def _finish(x: SparseTensor, residual: SparseTensor | None, relu: bool) -> SparseTensor:
    features = x.features if residual is None else x.features + residual.features
    return x.with_features(features.relu() if relu else features)


def _call(module: nn.Module, x: Any) -> Any:
    """Hand a module the SparseTensor if it is or contains one of ours, else just the features."""
    if (
        isinstance(module, SparseModule)
        or not isinstance(x, SparseTensor)
        or any(isinstance(part, SparseModule) for part in module.modules())
    ):
        return module(x)
    return x.with_features(module(x.features))


class ConvBlock(SparseModule):
    """`relu(norm(conv(x)) + residual)` as one step, on `conv`'s output sites. `norm` is ours or torch's."""

    def __init__(self, conv: nn.Module, norm: nn.Module, relu: bool = True) -> None:
        super().__init__()
        self.conv, self.norm, self.relu = check_module("conv", conv), check_module("norm", norm), bool(relu)

    def forward(self, x: SparseTensor, residual: SparseTensor | None = None) -> SparseTensor:
        if torch.compiler.is_dynamo_compiling():
            return call_eagerly(ConvBlock.forward, self, x, residual)
        modules: Any = self._modules
        conv, norm = modules["conv"], modules["norm"]
        if _can_fuse(conv, norm):
            return _fused(conv, norm, x, residual, self.relu)
        x = conv(x)
        if residual is not None:
            _check_residual(residual, x._sites, x.features.shape[1])
        return _finish(_call(norm, x), residual, self.relu)

    def extra_repr(self) -> str:
        return f"relu={self.relu}"


class Sequential(SparseModule, nn.Sequential):
    """Torch's `Sequential` for sparse and plain modules alike. It fuses convolution, norm and ReLU."""

    @eager
    def forward(self, x: SparseTensor | Tensor) -> Any:
        pending: list[Any] = [None, None, *reversed(self._modules.values())]
        while len(pending) > 2:
            module = pending.pop()
            if not isinstance(x, SparseTensor):
                x = module(x)
                continue
            conv, norm = (module, pending.pop()) if _can_fuse(module, pending[-1]) else (None, module)
            if conv is None and not is_plain(norm, NORMS):
                x = _call(module, x)
                continue
            if relu := is_plain(pending[-1], RELUS):
                pending.pop()
            x = apply_norm(x, state_of(norm), relu) if conv is None else _fused(conv, norm, x, None, relu)
        return x

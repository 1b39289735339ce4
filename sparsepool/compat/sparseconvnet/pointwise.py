"""Layers that leave the sites alone: norms, activations and dropout."""

import math

import torch
from torch import Tensor, nn

from sparsepool.checks import check_integer, check_number
from sparsepool.compat.sparseconvnet._counters import count
from sparsepool.compat.sparseconvnet.containers import Sequential, _KeepsSize
from sparsepool.compat.sparseconvnet.tensor import SparseConvNetTensor, _check
from sparsepool.functional.batch_norm import apply_norm
from sparsepool.kernels.batch_norm import Norm
from sparsepool.nn.batch_norm import group_name


class _OnFeatures(_KeepsSize):
    def forward(self, input: SparseConvNetTensor) -> SparseConvNetTensor:
        return _check(input)._like(self._map(input.features))

    def _map(self, features: Tensor) -> Tensor:
        raise NotImplementedError


class NetworkInNetwork(_OnFeatures):
    """A linear layer whose weight is `[in, out]`."""

    def __init__(self, nIn: int, nOut: int, bias: bool) -> None:
        super().__init__()
        self.nIn, self.nOut = check_integer("nIn", nIn, 1), check_integer("nOut", nOut, 1)
        self.weight = nn.Parameter(torch.empty(nIn, nOut).normal_(0, math.sqrt(2 / nIn)))
        if bias:
            self.bias = nn.Parameter(torch.zeros(nOut))

    def _map(self, features: Tensor) -> Tensor:
        out = nn.functional.linear(features, self.weight.T, getattr(self, "bias", None))
        count(out, self.nIn * self.nOut)
        return out


class BatchNormalization(_OnFeatures):
    """Batch norm, and then a leaky ReLU of slope `leakiness`. `momentum` weights the old statistics."""

    running_mean: Tensor
    running_var: Tensor
    _steps: Tensor
    _ranks: tuple | None = None  # Holds the process group, once `synchronize_norms` has been called.

    def __init__(
        self,
        nPlanes: int,
        eps: float = 1e-4,
        momentum: float = 0.99,
        affine: bool = True,
        leakiness: float = 1,
    ) -> None:
        super().__init__()
        self.nPlanes, self.affine = check_integer("nPlanes", nPlanes, 1), affine
        self.eps, self.momentum = check_number("eps", eps, 0), check_number("momentum", momentum, 0, 1)
        self.leakiness = check_number("leakiness", leakiness)
        self.register_buffer("running_mean", torch.zeros(nPlanes))
        self.register_buffer("running_var", torch.ones(nPlanes))
        self.register_buffer("_steps", torch.tensor(0), persistent=False)
        if affine:
            self.weight, self.bias = nn.Parameter(torch.ones(nPlanes)), nn.Parameter(torch.zeros(nPlanes))

    def _map(self, features: Tensor) -> Tensor:
        weight, bias = (self.weight, self.bias) if self.affine else (None, None)
        steps = self._steps if self.training else None
        group = group_name(*self._ranks) if self.training and self._ranks else ""
        statistics = self.running_mean, self.running_var, steps
        norm = Norm(weight, bias, *statistics, self.eps, 1 - self.momentum, self.training, group)
        out = apply_norm(features, norm, relu=self.leakiness == 0)
        return out if self.leakiness in (0, 1) else nn.functional.leaky_relu(out, self.leakiness)

    def extra_repr(self) -> str:
        return f"{self.nPlanes}, eps={self.eps}, momentum={self.momentum}, leakiness={self.leakiness}"


class BatchNormReLU(BatchNormalization):
    def __init__(self, nPlanes: int, eps: float = 1e-4, momentum: float = 0.99) -> None:
        super().__init__(nPlanes, eps, momentum, leakiness=0)


class BatchNormLeakyReLU(BatchNormalization):
    def __init__(
        self, nPlanes: int, eps: float = 1e-4, momentum: float = 0.99, leakiness: float = 0.333
    ) -> None:
        super().__init__(nPlanes, eps, momentum, leakiness=leakiness)


def BatchNormELU(nPlanes: int, eps: float = 1e-4, momentum: float = 0.9) -> Sequential:
    return Sequential(BatchNormalization(nPlanes, eps, momentum), ELU())


def synchronize_norms(model: nn.Module, process_group: object = None) -> nn.Module:
    """Make each batch norm in `model` span all ranks' rows. SparseConvNet itself has no such function."""
    for module in model.modules():
        if isinstance(module, BatchNormalization):
            module._ranks = (process_group,)
    return model


class ReLU(_OnFeatures):
    def _map(self, features: Tensor) -> Tensor:
        return torch.relu(features)


class Sigmoid(_OnFeatures):
    def _map(self, features: Tensor) -> Tensor:
        return torch.sigmoid(features)


class Tanh(_OnFeatures):
    def _map(self, features: Tensor) -> Tensor:
        return torch.tanh(features)


class ELU(_OnFeatures):
    def _map(self, features: Tensor) -> Tensor:
        return nn.functional.elu(features)


class SELU(_OnFeatures):
    def _map(self, features: Tensor) -> Tensor:
        return torch.selu(features)


class LeakyReLU(_OnFeatures):
    def __init__(self, leak: float = 1 / 3) -> None:
        super().__init__()
        self.leak = leak

    def _map(self, features: Tensor) -> Tensor:
        return nn.functional.leaky_relu(features, self.leak)


class Dropout(_OnFeatures):
    """Unlike torch's, it scales in evaluation and not in training."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        self.p = check_number("p", p, 0, 1)

    def _map(self, features: Tensor) -> Tensor:
        return features * (self._mask(features).bernoulli_(1 - self.p) if self.training else 1 - self.p)

    def _mask(self, features: Tensor) -> Tensor:
        return torch.empty_like(features)


class BatchwiseDropout(Dropout):
    """Drops the same channels of every row."""

    def _mask(self, features: Tensor) -> Tensor:
        return features.new_empty(features.shape[1])

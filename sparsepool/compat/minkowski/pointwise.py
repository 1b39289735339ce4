"""Layers that treat each row by itself."""

from typing import Any, ClassVar

import torch
from torch import nn

from sparsepool.compat.minkowski._rows import check_rows
from sparsepool.compat.minkowski.network import MinkowskiModuleBase
from sparsepool.nn.module import is_plain


class MinkowskiLinear(nn.Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)

    def forward(self, input: Any) -> Any:
        return check_rows(input)._like(self.linear(input._F))


class MinkowskiSinusoidal(MinkowskiModuleBase):
    def __init__(self, in_channel: int, out_channel: int) -> None:
        super().__init__()
        self.in_channel, self.out_channel = in_channel, out_channel
        self.kernel = nn.Parameter(torch.rand(in_channel, out_channel))
        self.bias = nn.Parameter(torch.rand(1, out_channel))
        self.coef = nn.Parameter(torch.rand(1, out_channel))

    def forward(self, input: Any) -> Any:
        return check_rows(input)._like(self.coef * torch.addmm(self.bias, input._F, self.kernel).sin())


class MinkowskiNonlinearityBase(MinkowskiModuleBase):
    """Applies torch's layer `MODULE`, built from the same arguments, to the features."""

    MODULE: ClassVar[type[nn.Module]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.module = self.MODULE(*args, **kwargs)

    def forward(self, input: Any) -> Any:
        module: Any = self._modules["module"]  # A child is slow to read as an attribute.
        if is_plain(module, (nn.ReLU,)):
            return check_rows(input)._rectified(module.inplace)
        return check_rows(input)._like(module(input._F))


def _wrapping(layer: type[nn.Module]) -> Any:
    members = {"MODULE": layer, "__module__": __name__}
    return type(f"Minkowski{layer.__name__}", (MinkowskiNonlinearityBase,), members)


MinkowskiAlphaDropout = _wrapping(nn.AlphaDropout)
MinkowskiCELU = _wrapping(nn.CELU)
MinkowskiDropout = _wrapping(nn.Dropout)
MinkowskiELU = _wrapping(nn.ELU)
MinkowskiGELU = _wrapping(nn.GELU)
MinkowskiHardshrink = _wrapping(nn.Hardshrink)
MinkowskiHardsigmoid = _wrapping(nn.Hardsigmoid)
MinkowskiHardswish = _wrapping(nn.Hardswish)
MinkowskiHardtanh = _wrapping(nn.Hardtanh)
MinkowskiLeakyReLU = _wrapping(nn.LeakyReLU)
MinkowskiLogSigmoid = _wrapping(nn.LogSigmoid)
MinkowskiLogSoftmax = _wrapping(nn.LogSoftmax)
MinkowskiPReLU = _wrapping(nn.PReLU)
MinkowskiReLU = _wrapping(nn.ReLU)
MinkowskiReLU6 = _wrapping(nn.ReLU6)
MinkowskiRReLU = _wrapping(nn.RReLU)
MinkowskiSELU = _wrapping(nn.SELU)
MinkowskiSigmoid = _wrapping(nn.Sigmoid)
MinkowskiSiLU = _wrapping(nn.SiLU)
MinkowskiSoftmax = _wrapping(nn.Softmax)
MinkowskiSoftmin = _wrapping(nn.Softmin)
MinkowskiSoftplus = _wrapping(nn.Softplus)
MinkowskiSoftshrink = _wrapping(nn.Softshrink)
MinkowskiSoftsign = _wrapping(nn.Softsign)
MinkowskiTanh = _wrapping(nn.Tanh)
MinkowskiTanhshrink = _wrapping(nn.Tanhshrink)
MinkowskiThreshold = _wrapping(nn.Threshold)

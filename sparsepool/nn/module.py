"""The base class of layers that take a SparseTensor, and what containers ask of any module."""

from typing import Any

from torch import nn

from sparsepool.kernels.internals import is_plain as is_plain


class SparseModule(nn.Module):
    """Subclass it so that `Sequential` hands your module the SparseTensor, and not just its features."""


def weight_and_bias(module: nn.Module, name: str = "weight") -> tuple[Any, Any]:
    """Parameters are slow to read as attributes, though a wrapper may leave no other way."""
    parameters = module.__dict__["_parameters"]
    if name in parameters and "bias" in parameters:
        return parameters[name], parameters["bias"]
    return getattr(module, name), module.bias

"""The base class of layers that take a SparseTensor."""

from typing import Any

from torch import nn


class SparseModule(nn.Module):
    """Subclass it so that `Sequential` hands your module the SparseTensor, and not just its features."""


def weight_and_bias(module: nn.Module) -> tuple[Any, Any]:
    """Parameters are slow to read as attributes, though a wrapper may leave no other way."""
    try:
        return module._parameters["weight"], module._parameters["bias"]
    except KeyError:
        return module.weight, module.bias

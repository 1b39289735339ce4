"""The base class of layers that take a SparseTensor."""

from torch import nn


class SparseModule(nn.Module):
    """Subclass it so that `Sequential` hands your module the SparseTensor, and not just its features."""

"""Active sites and their index tables. NumPy arrays in, arrays out; tensors in, tensors out."""

from sparsepool.rules.pooling import active_pooling_table
from sparsepool.rules.rulebook import Rulebook, convolution, submanifold

__all__ = ["Rulebook", "active_pooling_table", "convolution", "submanifold"]

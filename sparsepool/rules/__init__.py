"""Active sites and their index tables. NumPy arrays in, arrays out; tensors in, tensors out."""

from sparsepool.rules.rulebook import Rulebook, convolution, submanifold

__all__ = ["Rulebook", "convolution", "submanifold"]

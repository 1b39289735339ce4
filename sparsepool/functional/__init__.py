"""The function behind each layer."""

from sparsepool.functional.batch_norm import batch_norm
from sparsepool.functional.conv import conv, conv_transpose, inverse_conv, submanifold_conv

__all__ = [
    "batch_norm",
    "conv",
    "conv_transpose",
    "inverse_conv",
    "submanifold_conv",
]

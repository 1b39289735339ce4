"""Ready-made blocks."""

from sparsepool.compat.minkowski.modules import resnet_block

__all__ = ["resnet_block"]

"""As much of cumm as it takes to feed spconv's voxelisers."""

from . import tensorview

__all__ = ["tensorview"]

"""Striding onto the cells that hold the input's sites, whatever the layer's window."""

from sparsepool.kernels.tables import Axes, Geometry
from sparsepool.rules.sites import Sites


def cell_geometry(stride: Axes) -> Geometry:
    """The window of a coarse site is its own cell."""
    return Geometry(stride, stride, (0,) * len(stride), (1,) * len(stride))


def floor_sites(sites: Sites, stride: Axes) -> Sites:
    """The sites `floor(coords / stride)`. As a `Route`'s outputs they go with any window of that stride."""
    return sites.reached(cell_geometry(stride))

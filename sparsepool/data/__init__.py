"""Point-cloud files, data set folders and synthetic rooms."""

from .classes import SCANNET20, SEMANTICKITTI, Classes
from .cloud import Cloud
from .layouts import find_scans
from .reading import read
from .synthetic import synthetic_room
from .writing import write_scannet

__all__ = [
    "SCANNET20",
    "SEMANTICKITTI",
    "Classes",
    "Cloud",
    "find_scans",
    "read",
    "synthetic_room",
    "write_scannet",
]

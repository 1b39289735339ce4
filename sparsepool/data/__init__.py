"""Point-cloud files, data set folders and synthetic rooms."""

from .classes import DALES, NUSCENES, S3DIS, SCANNET20, SCANNET200, SEMANTIC3D, SEMANTICKITTI, Classes
from .cloud import Cloud, Units
from .finding import find_scans
from .reading import read
from .synthetic import synthetic_room
from .writing import write_scannet

__all__ = [
    "DALES",
    "NUSCENES",
    "S3DIS",
    "SCANNET20",
    "SCANNET200",
    "SEMANTIC3D",
    "SEMANTICKITTI",
    "Classes",
    "Cloud",
    "Units",
    "find_scans",
    "read",
    "synthetic_room",
    "write_scannet",
]

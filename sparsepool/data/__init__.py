"""Point-cloud files, data set folders and synthetic rooms."""

from .cloud import Cloud
from .synthetic import synthetic_room

__all__ = ["Cloud", "synthetic_room"]

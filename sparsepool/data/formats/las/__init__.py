"""LAS and LAZ. laspy knows the point formats and lazrs compresses; a copy keeps all other bytes."""

from .reading import NOISE, count_points, field_names, largest_class, predicted_fields, read
from .writing import copy, create, new_field_names

SUFFIXES = (".las", ".laz")

__all__ = [
    "NOISE",
    "SUFFIXES",
    "copy",
    "count_points",
    "create",
    "field_names",
    "largest_class",
    "new_field_names",
    "predicted_fields",
    "read",
]

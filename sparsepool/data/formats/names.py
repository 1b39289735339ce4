"""What the names of a file's columns mean."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

import numpy as np

XYZ, RGB, NORMAL = ("x", "y", "z"), ("red", "green", "blue"), ("nx", "ny", "nz")

# Spellings without punctuation, the preferred one first.
_SPELLINGS = {
    "x": ("x", "easting"),
    "y": ("y", "northing"),
    "z": ("z", "elevation", "height"),
    **{color: (color, color[0], f"diffuse{color}", f"{color[0]}f") for color in RGB},
    **{f"n{axis}": (f"n{axis}", f"normal{axis}") for axis in XYZ},
    "intensity": ("intensity", "reflectance", "remission", "i"),
    "return_number": ("returnnumber",),
    "number_of_returns": ("numberofreturns",),
}
_LABELS = ("label", "labels")  # of classes in most files, but of objects in some
_CLASSES = ("classification", "class", "semantic", "semclass")
_MOST_CLASSES = 256


def standard_names(names: Iterable[str]) -> list[str]:
    """Lower-case names, with each known column but the labels under its one standard name."""
    result = [name.strip().lower() for name in names]
    bare = [_bare(name) for name in result]
    for standard, spellings in _SPELLINGS.items():
        found = next((spelling for spelling in spellings if spelling in bare), None)
        if found is not None:
            if bare.count(found) > 1:
                raise ValueError(f"more than one column is named {found!r}")
            result[bare.index(found)] = standard
    if repeated := [name for name in result if is_label(name) and result.count(name) > 1]:
        raise ValueError(f"more than one column is named {repeated[0]!r}")
    return result


def is_label(name: str) -> bool:
    return _bare(name) in _LABELS + _CLASSES


def is_known(name: str) -> bool:
    """Whether a cloud takes a column of this standard name for more than a field."""
    return name in _SPELLINGS or is_label(name)


def label_column(columns: Mapping[str, np.ndarray]) -> str | None:
    """The name of the column that holds the classes."""
    named = [name for name, column in columns.items() if is_label(name) and column.ndim == 1]
    if len(named) < 2:
        return named[0] if named else None
    # What is exported from LAS has a classification even if it is all 0 or 1, which mean "none".
    used = [name for name in named if (columns[name] > (_bare(name) == "classification")).any()]
    counts = {name: len(np.unique(columns[name])) for name in used}

    def numbers_objects(name: str, beside: str) -> bool:
        # Beside a classification from a ground filter, a few more labels are likely to be finer classes.
        least = _MOST_CLASSES if _bare(beside) == "classification" else counts[beside]
        return _bare(name) in _LABELS and _bare(beside) in _CLASSES and counts[name] >= least

    first, *others = [name for name in used if not any(numbers_objects(name, other) for other in used)] or [
        min(named, key=lambda name: _bare(name) not in _LABELS)
    ]
    for other in others:
        if not np.array_equal(columns[first], columns[other], equal_nan=True):
            raise ValueError(f"either of the columns {first} and {other} may hold the classes. Rename one")
    return first


def _bare(name: str) -> str:
    """CloudCompare writes "scalar_Intensity" and "//X", and people write "X (m)"."""
    return re.sub(r"^scalar_|[(\[].*[)\]]|[\W_]", "", name.lower())

"""What the columns of a file mean, whichever format it has."""

from __future__ import annotations

import re
from collections.abc import Iterable

import numpy as np

from ..cloud import Cloud

Columns = dict[str, np.ndarray]

XYZ, RGB, NORMAL = ("x", "y", "z"), ("red", "green", "blue"), ("nx", "ny", "nz")

# Spellings without punctuation, the preferred one first.
_SPELLINGS = {
    "x": ("x", "easting"),
    "y": ("y", "northing"),
    "z": ("z", "elevation", "height"),
    **{color: (color, color[0], f"diffuse{color}") for color in RGB},
    **{f"n{axis}": (f"n{axis}", f"normal{axis}") for axis in XYZ},
    "label": ("label", "labels", "classification", "class", "semantic"),
    "intensity": ("intensity", "reflectance", "remission", "i"),
    "return_number": ("returnnumber",),
    "number_of_returns": ("numberofreturns",),
}
KNOWN = frozenset(_SPELLINGS)
_MOST_COLUMNS = 32  # More than this, and than the rows, are likely to be points.


def standard_names(names: Iterable[str]) -> list[str]:
    """Lower-case names, with each known column under its one standard name."""
    result = [name.strip().lower() for name in names]
    # CloudCompare writes "scalar_Intensity" and "//X", and people write "X (m)".
    bare = [re.sub(r"^scalar_|[(\[].*[)\]]|[\W_]", "", name) for name in result]
    for standard, spellings in _SPELLINGS.items():
        found = next((spelling for spelling in spellings if spelling in bare), None)
        if found is not None:
            if bare.count(found) > 1:
                raise ValueError(f"more than one column is named {found!r}")
            result[bare.index(found)] = standard
    return result


def name_by_content(table: np.ndarray, *, seven: tuple[str, ...] | None = None) -> Columns:
    """Name the columns of a table with no header. `seven` is the format's custom for seven columns."""
    if table.shape[1] < 3:
        raise ValueError(f"expected at least the 3 columns x, y and z, found {table.shape[1]}")
    if table.shape[1] > max(len(table), _MOST_COLUMNS):
        raise ValueError(f"expected a row for each point, found the shape {list(table.shape)}. Transpose it")
    rest = table[np.isfinite(table[:, :3]).all(axis=1), 3:]
    names: list[str] = [*XYZ]
    if rest.shape[1] == 1:
        names.append("intensity")
    elif rest.shape[1] == 4:
        names += _name_four(rest, seven)
    elif rest.shape[1] in (3, 6):
        for triple in np.hsplit(rest, rest.shape[1] // 3):
            kind = NORMAL if _are_normals(triple) else RGB if _are_colors(triple) else None
            if kind is None or kind[0] in names:
                break
            names += kind
    names += [f"column{index + 1}" for index in range(len(names), table.shape[1])]
    return dict(zip(names, table.T, strict=True))


def _name_four(rest: np.ndarray, custom: tuple[str, ...] | None) -> tuple[str, ...]:
    color_first, color_last = _are_colors(rest[:, :3]), _are_colors(rest[:, 1:])
    if _are_normals(rest[:, :3]):
        return (*NORMAL, "column7")
    if _are_normals(rest[:, 1:]):
        return ("intensity", *NORMAL)
    if color_first and (rest[:, 3] == 255).all():
        return (*RGB, "alpha")
    if color_last and not color_first:
        return ("intensity", *RGB)
    if custom is None:
        raise ValueError(
            "7 columns without a header may be x y z red green blue label, or x y z intensity red green "
            "blue. Add a first line that names them"
        )
    return custom


def _are_normals(triple: np.ndarray) -> bool:
    lengths = np.linalg.norm(np.nan_to_num(triple), axis=1)
    return bool(lengths.any() and (np.abs(lengths[lengths > 0] - 1) < 0.02).all())


def _are_colors(triple: np.ndarray) -> bool:
    return bool((triple >= 0).all() and ((triple <= 1).all() or (triple == triple.round()).all()))


def to_cloud(columns: Columns) -> Cloud:
    """The rows with finite coordinates, as a cloud."""
    fields = dict(zip(standard_names(columns), columns.values(), strict=True))
    missing = [axis for axis in XYZ if axis not in fields or fields[axis].ndim != 1]
    if missing:
        raise ValueError(f"found no column {', '.join(missing)}; the columns are {', '.join(columns)}")
    finite = np.isfinite(fields["x"]) & np.isfinite(fields["y"]) & np.isfinite(fields["z"])
    if not finite.any():
        raise ValueError("it holds no points" + (" with finite coordinates" if len(finite) else ""))

    if finite.all():
        cloud = Cloud(_take(fields, XYZ, np.float64))
    else:
        fields = {name: column[finite] for name, column in fields.items()}
        cloud = Cloud(_take(fields, XYZ, np.float64), finite=finite)
    single = {name for name, column in fields.items() if column.ndim == 1}
    if single.issuperset(RGB):
        whole = fields["red"].dtype.kind in "iu"
        cloud.colors = _scale_colors(_take(fields, RGB, np.float32), whole)
    if single.issuperset(NORMAL):
        cloud.normals = _take(fields, NORMAL, np.float32)
    if "intensity" in single:
        cloud.intensity = fields.pop("intensity").astype(np.float32)
    if "label" in single:
        cloud.labels = to_labels(fields.pop("label"))
    cloud.fields = fields
    return cloud


def to_labels(column: np.ndarray) -> np.ndarray:
    if column.dtype.kind == "f":
        column = np.where(np.isnan(column), -1, column)  # as CloudCompare saves a point without one
    labels = column.astype(np.int64)
    if column.dtype.kind == "f" and (labels != column).any():
        raise ValueError(f"labels must be whole numbers, found {column[labels != column][0]}")
    return labels


def _take(fields: Columns, names: tuple[str, ...], dtype: type) -> np.ndarray:
    result: np.ndarray = np.empty((len(fields[names[0]]), len(names)), dtype)
    for index, name in enumerate(names):
        result[:, index] = fields.pop(name)
    return result


def _scale_colors(colors: np.ndarray, whole: bool) -> np.ndarray:
    # The type does not tell the range: 8-bit values are common in 16-bit and in float columns.
    if not whole:
        colors[~np.isfinite(colors)] = 0
    top = colors.max()
    colors /= 65535 if top > 255 else 255 if whole or top > 1.001 else 1
    return colors.clip(0, 1, out=colors)

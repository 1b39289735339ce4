"""From the columns of a file, whichever format it has, to a cloud."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..cloud import Cloud, Units, is_measured
from .names import NORMAL, RGB, XYZ, label_column, standard_names

Columns = dict[str, np.ndarray]

_HARMONICS = ("f_dc_0", "f_dc_1", "f_dc_2")  # a Gaussian splat's colour, seen from all sides
_FIRST_HARMONIC = 0.5 / np.sqrt(np.pi)
_OVERSHOOT = 0.05  # Filters and resampling push colours a little out of their range.


@dataclass
class Table:
    """A column for each field of a file, under the file's own names, and what its header says of them."""

    columns: Columns
    units: Units | None = None
    degrees: bool = False


def standard_columns(columns: Columns) -> Columns:
    """The columns under their standard names. They must include x, y and z."""
    fields = dict(zip(standard_names(columns), columns.values(), strict=True))
    if missing := [axis for axis in XYZ if axis not in fields or fields[axis].ndim != 1]:
        raise ValueError(f"found no column {', '.join(missing)}; the columns are {', '.join(columns)}")
    return fields


def to_cloud(table: Table) -> Cloud:
    """The rows with finite coordinates, as a cloud. The table is emptied, to free its memory on the way."""
    fields = standard_columns(table.columns)
    table.columns.clear()
    finite = np.isfinite(fields["x"]) & np.isfinite(fields["y"]) & np.isfinite(fields["z"])
    if not finite.any():
        raise ValueError("it holds no points" + (" with finite coordinates" if len(finite) else ""))
    if not finite.all():
        fields = {name: column[finite] for name, column in fields.items()}

    cloud = Cloud(_take(fields, XYZ, np.float64), units=table.units, degrees=table.degrees)
    cloud.finite = None if finite.all() else finite
    cloud.colors = take_colors(fields)
    if cloud.colors is None and _has(fields, _HARMONICS):
        harmonics = np.stack([fields[name] for name in _HARMONICS], axis=1)
        cloud.colors = np.nan_to_num(0.5 + _FIRST_HARMONIC * harmonics).clip(0, 1).astype(np.float32)
    if _are_measured(fields, NORMAL):
        cloud.normals = _take(fields, NORMAL, np.float32)
    if _are_measured(fields, ("intensity",)):
        cloud.intensity = fields.pop("intensity").astype(np.float32)
    if name := label_column(fields):
        cloud.labels = to_labels(fields.pop(name))
    if "withheld" in fields and fields["withheld"].ndim == 1 and (fields["withheld"] == 1).any():
        cloud.withheld = fields["withheld"] == 1
    cloud.fields = fields
    return cloud


def to_labels(column: np.ndarray) -> np.ndarray:
    if column.dtype.kind == "f":
        column = np.where(np.isnan(column), -1, column)  # as CloudCompare saves a point without one
    labels = column.astype(np.int64)
    if column.dtype.kind == "f" and (labels != column).any():
        raise ValueError(f"labels must be whole numbers, found {column[labels != column][0]}")
    return labels


def are_whole(values: np.ndarray) -> bool:
    return bool((values == values.round()).all())


def has_colors(fields: Columns) -> bool:
    return _has(fields, _HARMONICS) or _are_measured(dict(fields), RGB)


def _has(fields: Columns, names: tuple[str, ...]) -> bool:
    return all(name in fields and fields[name].ndim == 1 for name in names)


def _are_measured(fields: Columns, names: tuple[str, ...]) -> bool:
    """Whether all these columns are there and hold something. Placeholders are taken out of `fields`."""
    if not _has(fields, names):
        return False
    if any(is_measured(fields[name]) for name in names):
        return True
    for name in names:
        del fields[name]
    return False


def _take(fields: Columns, names: tuple[str, ...], dtype: type) -> np.ndarray:
    result: np.ndarray = np.empty((len(fields[names[0]]), len(names)), dtype)
    for index, name in enumerate(names):
        result[:, index] = fields.pop(name)
    return result


def take_colors(fields: Columns) -> np.ndarray | None:
    """Take red, green and blue out of `fields`, as float32 `[N, 3]` from 0 to 1.

    The type does not tell the range: 8-bit values are common in 16-bit and in float columns.
    """
    if not _are_measured(fields, RGB):
        return None
    for name in RGB:
        if fields[name].dtype == np.int8:  # as PLY files that say "char" for "uchar"
            fields[name] = fields[name].view(np.uint8)
    is_float = fields["red"].dtype.kind == "f"
    colors = _take(fields, RGB, np.float32)
    if is_float:
        colors[~np.isfinite(colors)] = 0
    low, top = colors.min(), colors.max()
    # Fractions that pass 1 a little are highlights, not the darkest of 255 levels.
    is_unit = is_float and (top <= 1 or (top < 4 and not are_whole(colors)))
    scale = 1 if is_unit else 255 if top <= 255 * (1 + _OVERSHOOT) else 65535
    if is_unit and low < -_OVERSHOOT and max(-low, top) <= 1 + _OVERSHOOT:
        colors = (colors + 1) / 2
    elif low < -_OVERSHOOT * scale or top > 65535:
        raise ValueError(
            f"its colours run from {low:g} to {top:g}. Expected 0 to 1, -1 to 1, 0 to 255 or 0 to 65535"
        )
    else:
        colors /= scale
    return colors.clip(0, 1, out=colors)

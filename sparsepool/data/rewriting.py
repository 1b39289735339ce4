"""A scan written again as PLY or LAS, with all that it holds and some new fields.

Among the `new` fields, `CLASSES` takes the place of the scan's own classes.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from . import layouts
from .folders import ends_with
from .formats import las, ply
from .formats.columns import Columns, has_colors, standard_columns, take_colors, to_cloud
from .formats.names import RGB, is_label, label_column
from .predictions import CLASSES, predicted_fields
from .reading import read_table

_CONFIDENCE = "confidence"  # An earlier model's says nothing of the new classes.


def to_ply(source: Path, file: BinaryIO, new: Columns, paint: Columns | None) -> None:
    """`paint` is a colour for each point, for a scan that has none."""
    if ends_with(source, ".ply") and not ends_with(source, layouts.LABELLED_MESH):
        result = ply.load(source)
    else:
        columns = standard_columns(read_table(source).columns)
        colors = take_colors(columns)
        own = {axis: columns.pop(axis) for axis in "xyz"} | ({} if colors is None else color_bytes(colors))
        result = ply.Ply([ply.Element("vertex", len(own["x"]), {**own, **_flat(columns)})])
    vertices, earlier = result.vertices, predicted_fields(source)
    _check_rows(vertices.rows, new)
    dropped = _replaced(earlier, [*new, *RGB])
    properties = {name: v for name, v in vertices.properties.items() if name.lower() not in dropped}
    plain = {name: values for name, values in properties.items() if isinstance(values, np.ndarray)}
    if CLASSES in new:
        properties.pop(label_column(plain) or "", None)
        properties = {f"source_{name}" if is_label(name) else name: v for name, v in properties.items()}
    if paint is not None and not has_colors(standard_columns(plain)):
        properties = {name: values for name, values in properties.items() if name.lower() not in RGB}
        new = paint | new
    vertices.properties = {**properties, **new}
    result.predicted = _all_predicted(earlier, dropped, new)
    ply.write(file, result)


def to_las(source: Path, file: BinaryIO, new: Columns, *, compress: bool) -> None:
    earlier = predicted_fields(source)
    dropped = _replaced(earlier, [*new, *RGB])
    own: Columns = {}
    if ends_with(source, *las.SUFFIXES):
        original: BinaryIO = source.open("rb")
    else:
        cloud = to_cloud(read_table(source))
        cloud.fields = {
            f"source_{name}" if is_label(name) else name: values
            for name, values in _flat(cloud.fields).items()
            if name not in dropped
        }
        cloud.labels = None if CLASSES in new else cloud.labels
        original, own = las.create(cloud)
    with original:
        _check_rows(las.count_points(original), new)
        las.copy(
            original,
            file,
            compress=compress,
            classes=new.get(CLASSES),
            added=own | {name: values for name, values in new.items() if name != CLASSES},
            dropped=dropped,
            predicted=_all_predicted(earlier, dropped, new),
        )


def color_bytes(colors: np.ndarray) -> Columns:
    return dict(zip(RGB, np.round(colors.T * 255).astype(np.uint8), strict=True))


def _check_rows(rows: int, new: Columns) -> None:
    for name, values in new.items():
        if values.shape != (rows,):
            raise ValueError(f"it has {rows:,} points, but {name} has the shape {list(values.shape)}")


def _replaced(earlier: list[str], names: Iterable[str]) -> set[str]:
    return set(earlier) & {_CONFIDENCE, *map(str.lower, names)}


def _all_predicted(earlier: list[str], dropped: set[str], new: Columns) -> list[str]:
    return [name for name in earlier if name not in dropped] + [name.lower() for name in new]


def _flat(columns: Columns) -> Columns:
    """One number a field, under a name of one word."""
    flat: Columns = {}
    for name, values in columns.items():
        word = re.sub(r"\s+", "_", name) or "unnamed"
        for index, column in enumerate(values.reshape(len(values), -1).T):
            key = word if values.ndim == 1 else f"{word}_{index}"
            while key in flat:
                key += "_"
            flat[key] = column
    return flat

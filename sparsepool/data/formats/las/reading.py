"""From a LAS or LAZ file to columns."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..columns import Columns, Table
from ..decoding import decode
from ..names import XYZ, is_label, standard_names
from . import extra
from .container import PREDICTED, Container, parse
from .points import point_format, read_rows, standard_fields
from .units import read_units

NOISE = (7, 18)  # the classes "low point" and "high noise"


def read(path: Path, wanted: Callable[[str], bool] = lambda name: True) -> Table:
    """The fields whose standard names are `wanted`."""
    with path.open("rb") as file:
        las = parse(file)
        units, degrees = read_units(las)
        standard = list(filter(wanted, _standard_names(las)))
        extras = {name: field for name, field in extra_fields(las).items() if wanted(*standard_names([name]))}
        columns: Columns = {}
        for rows in read_rows(las):
            points = standard_fields(las, rows)
            for name in standard:
                _append(columns, name, np.asarray(points[name.upper() if name in XYZ else name]))
            for name, field in extras.items():
                _append(columns, name, rows[:, field.span])
    if not columns:
        raise ValueError("it holds no points")
    for name, field in extras.items():
        columns[name] = field.values(columns[name])
    for axis in XYZ:
        columns[axis] = columns[axis] * las.header.get(f"{axis}_scale")
        columns[axis] += las.header.get(f"{axis}_offset")
    return Table(columns, units, degrees)


def field_names(path: Path) -> list[str]:
    with path.open("rb") as file:
        las = parse(file)
        return [*_standard_names(las), *extra_fields(las)]


def count_points(file: BinaryIO) -> int:
    return parse(file).points


def largest_class(path: Path) -> int:
    with path.open("rb") as file:
        return int(point_format(parse(file)).dimension_by_name("classification").max)


def predicted_fields(path: Path) -> list[str]:
    with path.open("rb") as file:
        return [name for body in parse(file).bodies(PREDICTED) for name in decode(body).split()]


def extra_fields(las: Container) -> dict[str, extra.Field]:
    """By lower-case name, with "extra_" in front of one that another field has."""
    taken, found = _standard_names(las), {}
    for field in extra.fields(las):
        name = field.name.lower()
        while is_label(name) or standard_names([name])[0] in taken:
            name = f"extra_{name}"
        taken += standard_names([name])
        found[name] = field
    return found


def _standard_names(las: Container) -> list[str]:
    return [name.lower() for name in point_format(las).standard_dimension_names]


def _append(columns: Columns, name: str, values: np.ndarray) -> None:
    """Grow a column in place. Batches joined at the end would leave their memory with the process."""
    column = columns.setdefault(name, np.empty(0, values.dtype))
    column.resize((len(column) + len(values), *values.shape[1:]), refcheck=False)
    column[-len(values) :] = values

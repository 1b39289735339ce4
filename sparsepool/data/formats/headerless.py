"""Naming the columns of a table that has no header, by what they hold."""

from __future__ import annotations

import numpy as np

from .columns import Columns, are_whole
from .names import NORMAL, RGB, XYZ

LABEL_LAST, COLOR_LAST = (*RGB, "label"), ("intensity", *RGB)
_MOST_COLUMNS = 32  # More than this, and than the rows, are likely to be points.
_FEW = 40  # Most sets of classes have no greater id, and nearly every photograph has a brighter blue.
_WAY_OUT = "Name the columns: in a first line such as x,y,z,... for text, or as a structured array for .npy"


def name_by_content(table: np.ndarray, *, seven: tuple[str, ...] | None = None) -> Columns:
    """`seven` is the format's custom for what follows x, y and z in seven columns."""
    if table.shape[1] < 3:
        raise ValueError(f"expected at least the 3 columns x, y and z, found {table.shape[1]}")
    if table.shape[1] > max(len(table), _MOST_COLUMNS):
        raise ValueError(f"expected a row for each point, found the shape {list(table.shape)}. Transpose it")
    finite = np.isfinite(table[:, :3]).all(axis=1)
    rows = table if finite.all() else table[finite]
    if _starts_with_ids(rows):
        raise ValueError(
            "its first column looks like the points' numbers, and x and y may follow in either order. "
            + _WAY_OUT
        )
    rest = rows[:, 3:]
    if rest.shape[1] == 1:
        return named(table, ("intensity",))
    return named(table, _name_four(rest, seven) if rest.shape[1] == 4 else name_triples(rest))


def named(table: np.ndarray, rest: tuple[str, ...]) -> Columns:
    """x, y, z, then these names, then the columns' numbers."""
    names = [*XYZ, *rest]
    names += [f"column{index + 1}" for index in range(len(names), table.shape[1])]
    return dict(zip(names, table.T, strict=True))


def name_triples(rest: np.ndarray) -> tuple[str, ...]:
    """Colours, normals or both, if that is what three or six columns hold."""
    names: tuple[str, ...] = ()
    for triple in np.hsplit(rest, rest.shape[1] // 3) if rest.shape[1] in (3, 6) else ():
        kind = NORMAL if _are_normals(triple) else RGB if _are_colors(triple) else None
        if kind is None or kind[0] in names:
            break
        names += kind
    return names


def _starts_with_ids(rows: np.ndarray) -> bool:
    """Surveyors' files start each row with the point's number, and pandas with its index."""
    if rows.shape[1] < 4 or len(rows) < 2 or not are_whole(first := rows[:, 0]):
        return False
    steps = np.diff(first.astype(np.float64))
    if are_whole(rows[:, 1]) or are_whole(rows[:, 2]):  # so x may well be whole too
        return len(rows) >= 10 and bool((steps == 1).all()) and np.ptp(rows[:, 1]) > 0
    return bool((steps > 0).all()) or (len(rows) >= 10 and 4 * len(np.unique(first)) > len(rows))


def _name_four(rest: np.ndarray, custom: tuple[str, ...] | None) -> tuple[str, ...]:
    color_first, color_last = _are_colors(rest[:, :3]), _are_colors(rest[:, 1:])
    if _are_returns(rest[:, 1:3]) and _are_labels(rest[:, 3], beside=rest[:, 0]):
        return ("intensity", "return_number", "number_of_returns", "label")
    if color_last and custom == COLOR_LAST and rest[:, 1:].max() > 1:
        return custom
    if _are_normals(rest[:, :3]):
        return (*NORMAL, "column7")
    if _are_normals(rest[:, 1:]):
        return ("intensity", *NORMAL)
    if color_first and (rest[:, 3] == 255).all():
        return (*RGB, "alpha")
    if color_last and (
        not color_first or (rest[:, 3].max() > _FEW and rest[:, 1:].max() <= 255 < rest[:, 0].max())
    ):
        return COLOR_LAST
    if custom is None or (custom == LABEL_LAST and not _are_labels(rest[:, 3], beside=rest[:, 2])):
        raise ValueError(
            "7 columns without a header may be x y z red green blue label, or x y z intensity red green "
            f"blue. {_WAY_OUT}"
        )
    return custom


def _are_labels(column: np.ndarray, beside: np.ndarray) -> bool:
    """Blue would take about as many values as the green beside it, and not only small ones."""
    values = np.unique(column[~np.isnan(column)])
    are_few = len(values) <= 256 and 2 * len(values) <= len(np.unique(beside))
    return are_whole(values) and (are_few or bool((values <= _FEW).all()))


def _are_returns(pair: np.ndarray) -> bool:
    """A return's number, and its pulse's number of returns."""
    number, count = pair.T
    is_ordered = ((number >= 1) & (number <= count) & (count <= 15)).all()
    return (
        len(pair) >= 10 and are_whole(pair) and bool(is_ordered) and 2 * (number == 1).sum() > len(pair) // 2
    )


def _are_normals(triple: np.ndarray) -> bool:
    lengths = np.linalg.norm(np.nan_to_num(triple), axis=1)
    return bool(lengths.any() and (np.abs(lengths[lengths > 0] - 1) < 0.02).all())


def _are_colors(triple: np.ndarray) -> bool:
    return bool((triple >= 0).all() and ((triple <= 1).all() or are_whole(triple)))

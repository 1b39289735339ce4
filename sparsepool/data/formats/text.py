"""Tables as text, with or without a header, as programs and spreadsheets save them."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..cloud import Units
from .columns import Table, are_whole
from .decoding import decode, lines_of
from .headerless import name_by_content
from .names import XYZ, is_known, standard_names

_DELIMITERS = (";", "\t", "|", ",", None)  # None is any run of white space
_HEAD = 1 << 16  # characters in which the table must start
_BLANK = ' \t\r\n,;|"\x1a'
_POINT = re.compile(r"\s*(-?\d+(\.\d+)?[\s,;]+){3}")  # before any text, as in a surveyor's list
_DEGREE = 0.0  # which is no length
_METRES = {
    spelling: size
    for size, spellings in {
        1.0: "m metre metres meter meters",
        0.01: "cm centimetre centimetres centimeter centimeters",
        0.001: "mm millimetre millimetres millimeter millimeters",
        1000.0: "km",
        0.0254: "in inch inches",
        0.3048: "ft foot feet ift",
        0.9144: "yd",
        1200 / 3937: "usft ftus sft ussurveyfoot ussurveyfeet",
        _DEGREE: "° deg degree degrees",
    }.items()
    for spelling in spellings.split()
}


class _Layout(NamedTuple):
    start: int  # lines above the first row
    delimiter: str | None
    width: int
    names: list[str] | None = None
    units: tuple[float | None, ...] = (None, None, None)  # of x, y and z, in metres
    numbered: int | None = None  # the first column that pandas's header 0,1,2,... has a number for


def read(path: Path, *, seven: tuple[str, ...] | None = None) -> Table:
    """`seven` is the custom for what follows x, y and z in seven columns that have no header."""
    content = decode(path.read_bytes())
    layout = _find_layout([line.rstrip("\n") for line in lines_of(content[:_HEAD])])
    if layout is None:
        raise ValueError("found neither a header with x, y and z nor a row of numbers")
    # Columns that we have no use for may hold anything, such as a name.
    lenient = {index: _number for index, name in enumerate(layout.names or ()) if not is_known(name)}
    counts: list[int] = []
    rows = _rows(content, layout, counts)
    first = list(islice(rows, 1))
    if first and layout.names and (width := len(_split(first[0][1], layout.delimiter))) != layout.width:
        raise ValueError(
            f"the header on line {layout.start} names {layout.width} columns, but the rows have {width}"
        )
    table = parse_numbers(
        chain(first, rows),
        "line",
        decimal_commas=layout.delimiter != ",",
        missing=layout.delimiter or " ",
        delimiter=layout.delimiter,
        quotechar='"',
        converters=lenient,
    )
    if counts and sum(counts) != len(table):
        raise ValueError(
            f"a line with a single number promises {sum(counts):,} points, but there are {len(table):,}"
        )
    if layout.numbered == 0 and are_whole(table[:, :3]):
        raise ValueError(
            f"line {layout.start} may be a point or the columns' numbers. Start with a line such as x,y,z,..."
        )
    if layout.names is None:
        return Table(name_by_content(table[:, layout.numbered :], seven=seven))
    columns = zip(layout.names, table.T, strict=True)
    result = Table({name: column for name, column in columns if name in XYZ or not np.isnan(column).all()})
    x, y, z = layout.units
    if None not in (x, y) and x != y:
        raise ValueError("its header names different units for x and y")
    result.degrees = _DEGREE in (x, y)
    if horizontal := x or y:
        result.units = Units(horizontal, z or horizontal)
    return result


def read_numbers(path: Path) -> np.ndarray:
    """Rows of numbers and nothing else."""
    lines = enumerate(lines_of(decode(path.read_bytes())), 1)
    return parse_numbers(((number, line) for number, line in lines if line.strip(_BLANK)), "line")


def holds_table(path: Path) -> bool:
    """Whether a text file is meant as a table, unlike a licence or a list of names."""
    return any(_header(line) or _row_of_numbers(line) or _POINT.match(line) for line in head(path))


def head(path: Path) -> list[str]:
    with path.open("rb") as file:
        return [line.rstrip("\n") for line in lines_of(decode(file.read(_HEAD)))]


def parse_numbers(
    lines: Iterable[tuple[int, str]],
    unit: str,
    *,
    decimal_commas: bool = False,
    missing: str | None = None,
    **options: Any,
) -> np.ndarray:
    """Numbered lines as a float64 table. An error names the line.

    With a delimiter as `missing`, a cell that is empty, as from pandas, or NA, as from R, is NaN.
    """
    last = None
    mark = re.escape(missing or "")
    gap = re.compile(
        rf'(?<![^{mark}]) *(?:NA|"")? *(?![^{mark}])' if missing and missing != " " else r"\bNA\b"
    )

    def track() -> Iterator[str]:
        nonlocal last
        for last in lines:
            line = last[1].replace(",", ".") if decimal_commas else last[1]
            # The pattern is slow, so it waits for a sign of a gap.
            if missing and ("NA" in line or (missing != " " and _has_gap(line, missing))):
                line = gap.sub("nan", line)
            yield line
        if last is None:
            raise EOFError

    try:
        return np.loadtxt(track(), comments=None, ndmin=2, **options)
    except EOFError:
        raise ValueError("it holds no points") from None
    except ValueError as error:
        assert last is not None
        cause = str(error).split(" at row")[0]
        raise ValueError(f"{unit} {last[0]}, {last[1].strip()[:80]!r}: {cause}") from None


def _has_gap(line: str, delimiter: str) -> bool:
    return 2 * delimiter in f"{delimiter}{line}{delimiter}".replace(" ", "").replace('"', "")


def _find_layout(lines: list[str]) -> _Layout | None:
    for index, line in enumerate(lines):
        if header := _header(line):
            if _header(next((text for text in lines[index + 1 :] if text.strip(_BLANK)), "")):
                continue  # a title that mentions x, y and z
            return _named_layout(lines, index, *header)
        if numbered := _numbered_layout(line, index):
            return numbered
        if row := _row_of_numbers(line):
            delimiter, width = row
            above = next((text.strip() for text in reversed(lines[:index]) if text.strip(_BLANK)), "")
            if above.isdecimal():
                return _Layout(max(i for i in range(index) if lines[i].strip() == above), delimiter, width)
            cells = [cell for cell in _split(above, delimiter) if cell]
            is_damaged_row = sum(map(_is_number, cells)) >= 2 and _is_number(cells[0])
            if not above.startswith("#") and (len(cells) == width or is_damaged_row):
                raise ValueError(
                    f"{above[:80]!r} is neither a header with x, y and z nor a row of numbers. "
                    "If it is a title, start it with #"
                )
            return _Layout(index, delimiter, width)
    return None


def _named_layout(lines: list[str], index: int, delimiter: str | None, names: list[str]) -> _Layout:
    """The units may stand in the header, as in "X (ft)", or in a row of their own below it."""
    cells = _split(re.sub(r"\s+(?=[(\[])", "", lines[index].lstrip("#/% ")), delimiter)
    units = [_unit("".join(re.findall(r"[(\[].*[)\]]", cell))) for cell in cells]
    below = next((at for at in range(index + 1, len(lines)) if lines[at].strip(_BLANK)), index)
    row = _split(lines[below].lstrip("#/% "), delimiter)
    axes = [names.index(axis) for axis in XYZ]
    if all(axis < len(row) and _is_unit(row[axis]) for axis in axes) and not any(map(_is_number, row)):
        index, units = below, [_unit(cell) for cell in row]
    return _Layout(
        index + 1, delimiter, len(names), names, tuple(dict(enumerate(units)).get(a) for a in axes)
    )


def _is_unit(cell: str) -> bool:
    return _unit(cell) is not None or bool(re.fullmatch(r"-|[(\[].*[)\]]", cell))


def _unit(cell: str) -> float | None:
    return _METRES.get(re.sub(r"[\s()\[\]._-]", "", cell.lower()))


def _numbered_layout(line: str, index: int) -> _Layout | None:
    """pandas numbers the columns that have no names, and leaves the cell above its index empty."""
    for delimiter in _DELIMITERS:
        cells = _split(line, delimiter)
        first = int(cells[:1] == [""])
        if len(cells) - first >= 3 and cells[first:] == [str(number) for number in range(len(cells) - first)]:
            return _Layout(index + 1, delimiter, len(cells), numbered=first)
    return None


def _header(line: str) -> tuple[str | None, list[str]] | None:
    line = re.sub(r"\s+[(\[][^)\]]*[)\]]", "", line.lstrip("#/% "))
    for delimiter in _DELIMITERS:
        cells = _split(line.rstrip(_BLANK.replace('"', "")), delimiter)
        # One at a time, because a title may well repeat a word.
        if {standard_names([cell])[0] for cell in cells}.issuperset(XYZ):
            return delimiter, standard_names(cells)
    return None


def _row_of_numbers(line: str) -> tuple[str | None, int] | None:
    for delimiter in _DELIMITERS:
        cells = _split(line.strip().rstrip(delimiter), delimiter)
        if len(cells) > 1 and all(map(_is_number, cells)):
            return delimiter, len(cells)
    return None


def _rows(text: str, layout: _Layout, counts: list[int]) -> Iterator[tuple[int, str]]:
    """The rows with their line numbers. Lines that count the points, as in PTS, go to `counts`."""
    unseen = {".", ","}  # as decimal marks
    for number, line in islice(enumerate(lines_of(text), 1), layout.start, None):
        content = line.strip(_BLANK)
        if not content or content.startswith(("# ", "//")):  # but "#N/A" is a spreadsheet's error
            continue
        if content.isdecimal():
            counts.append(int(content))
            continue
        line = line.rstrip(" \r\n")
        while (
            layout.delimiter
            and line.endswith(layout.delimiter)
            and line.count(layout.delimiter) >= layout.width
        ):
            line = line[:-1]
        yield number, line
        # Names and dates may hold either mark. Splitting is slow, so it waits for one that is new.
        if layout.delimiter != "," and any(mark in line for mark in unseen):
            unseen.difference_update(*filter(_is_number, _split(line, layout.delimiter)))
            if not unseen:
                raise ValueError("the numbers have both points and commas, so either may separate thousands")


def _split(line: str, delimiter: str | None) -> list[str]:
    if delimiter is None:
        line = " ".join(line.split())
    cells = next(csv.reader([line.replace("\0", "?")], delimiter=delimiter or " ", skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _number(cell: str) -> float:
    return float(cell) if _is_number(cell) and "," not in cell else np.nan


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True

"""Where the table in a text file starts, how it is delimited, and what its header says."""

from __future__ import annotations

import csv
import re
from typing import NamedTuple

from .names import XYZ, standard_names

_DELIMITERS = (";", "\t", "|", ",", None)  # None is any run of white space
BLANK = ' \t\r\n,;|"\x1a'
_POINT = re.compile(r"\s*(-?\d+(\.\d+)?[\s,;]+){3}")  # before any text, as in a surveyor's list
DEGREE = 0.0  # which is no length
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
        DEGREE: "° deg degree degrees",
    }.items()
    for spelling in spellings.split()
}


class Layout(NamedTuple):
    start: int  # lines above the first row
    delimiter: str | None
    width: int
    names: list[str] | None = None
    units: tuple[float | None, ...] = (None, None, None)  # of x, y and z, in metres
    numbered: int | None = None  # the first column that pandas's header 0,1,2,... has a number for


def is_of_table(line: str) -> bool:
    return bool(_header(line) or _row_of_numbers(line) or _POINT.match(line))


def find_layout(lines: list[str]) -> Layout | None:
    for index, line in enumerate(lines):
        if header := _header(line):
            if _header(next((text for text in lines[index + 1 :] if text.strip(BLANK)), "")):
                continue  # a title that mentions x, y and z
            return _named_layout(lines, index, *header)
        if numbered := _numbered_layout(line, index):
            return numbered
        if row := _row_of_numbers(line):
            delimiter, width = row
            above = next((text.strip() for text in reversed(lines[:index]) if text.strip(BLANK)), "")
            if above.isdecimal():
                return Layout(max(i for i in range(index) if lines[i].strip() == above), delimiter, width)
            cells = [cell for cell in split(above, delimiter) if cell]
            is_damaged_row = sum(map(is_number, cells)) >= 2 and is_number(cells[0])
            if not above.startswith("#") and (len(cells) == width or is_damaged_row):
                raise ValueError(
                    f"{above[:80]!r} is neither a header with x, y and z nor a row of numbers. "
                    "If it is a title, start it with #"
                )
            return Layout(index, delimiter, width)
    return None


def _named_layout(lines: list[str], index: int, delimiter: str | None, names: list[str]) -> Layout:
    """The units may stand in the header, as in "X (ft)", or in a row of their own below it."""
    cells = split(re.sub(r"\s+(?=[(\[])", "", lines[index].lstrip("#/% ")), delimiter)
    units = [_unit("".join(re.findall(r"[(\[].*[)\]]", cell))) for cell in cells]
    below = next((at for at in range(index + 1, len(lines)) if lines[at].strip(BLANK)), index)
    row = split(lines[below].lstrip("#/% "), delimiter)
    axes = [names.index(axis) for axis in XYZ]
    if all(axis < len(row) and _is_unit(row[axis]) for axis in axes) and not any(map(is_number, row)):
        index, units = below, [_unit(cell) for cell in row]
    return Layout(index + 1, delimiter, len(names), names, tuple(dict(enumerate(units)).get(a) for a in axes))


def _is_unit(cell: str) -> bool:
    return _unit(cell) is not None or bool(re.fullmatch(r"-|[(\[].*[)\]]", cell))


def _unit(cell: str) -> float | None:
    return _METRES.get(re.sub(r"[\s()\[\]._-]", "", cell.lower()))


def _numbered_layout(line: str, index: int) -> Layout | None:
    """pandas numbers the columns that have no names, and leaves the cell above its index empty."""
    for delimiter in _DELIMITERS:
        cells = split(line, delimiter)
        first = int(cells[:1] == [""])
        if len(cells) - first >= 3 and cells[first:] == [str(number) for number in range(len(cells) - first)]:
            return Layout(index + 1, delimiter, len(cells), numbered=first)
    return None


def _header(line: str) -> tuple[str | None, list[str]] | None:
    line = re.sub(r"\s+[(\[][^)\]]*[)\]]", "", line.lstrip("#/% "))
    for delimiter in _DELIMITERS:
        cells = split(line.rstrip(BLANK.replace('"', "")), delimiter)
        # One at a time, because a title may well repeat a word.
        if {standard_names([cell])[0] for cell in cells}.issuperset(XYZ):
            return delimiter, standard_names(cells)
    return None


def _row_of_numbers(line: str) -> tuple[str | None, int] | None:
    for delimiter in _DELIMITERS:
        cells = split(line.strip().rstrip(delimiter), delimiter)
        if len(cells) > 1 and all(map(is_number, cells)):
            return delimiter, len(cells)
    return None


def split(line: str, delimiter: str | None) -> list[str]:
    if delimiter is None:
        line = " ".join(line.split())
    cells = next(csv.reader([line.replace("\0", "?")], delimiter=delimiter or " ", skipinitialspace=True))
    return [cell.strip() for cell in cells]


def is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True

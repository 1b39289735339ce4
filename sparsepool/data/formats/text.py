"""Tables as text, with or without a header, as programs and spreadsheets save them."""

from __future__ import annotations

import codecs
import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from .columns import KNOWN, RGB, XYZ, Columns, name_by_content, standard_names

_DELIMITERS = (";", "\t", "|", ",", None)  # None is any run of white space
_HEAD = 1 << 16  # characters in which the table must start
_BLANK = ' \t\r\n,;|"\x1a'


class _Layout(NamedTuple):
    start: int  # lines above the first row
    delimiter: str | None
    width: int
    names: list[str] | None = None


def read(path: Path) -> Columns:
    layout = _find_layout(head(path))
    if layout is None:
        raise ValueError("found neither a header with x, y and z nor a row of numbers")
    # Columns that we have no use for may hold anything, such as a name.
    lenient = {index: _number for index, name in enumerate(layout.names or ()) if name not in KNOWN}
    counts: list[int] = []
    with open_text(path) as file:
        rows = _rows(file, layout, counts)
        first = list(islice(rows, 1))
        if first and layout.names and (width := len(_split(first[0][1], layout.delimiter))) != layout.width:
            raise ValueError(
                f"the header on line {layout.start} names {layout.width} columns, but the rows have {width}"
            )
        table = parse_numbers(
            chain(first, rows),
            "line",
            decimal_commas=layout.delimiter != ",",
            delimiter=layout.delimiter,
            quotechar='"',
            converters=lenient,
        )

    is_pts = path.suffix.lower() == ".pts"
    if counts and sum(counts) != len(table):
        raise ValueError(
            f"a line with a single number promises {sum(counts):,} points, but there are {len(table):,}"
        )
    if layout.names is None:
        return name_by_content(table, seven=("intensity", *RGB) if is_pts else None)
    columns = zip(layout.names, table.T, strict=True)
    return {name: column for name, column in columns if name in KNOWN or not np.isnan(column).all()}


def holds_table(path: Path) -> bool:
    """Whether a text file is meant as a table, unlike a licence or a list of names."""
    return any(_header(line) or _row_of_numbers(line) for line in head(path))


def open_text(path: Path) -> TextIO:
    with path.open("rb") as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return path.open(encoding="utf-16" if wide else "utf-8-sig", errors="replace")


def head(path: Path) -> list[str]:
    with open_text(path) as file:
        return file.read(_HEAD).split("\n")


def parse_numbers(
    lines: Iterable[tuple[int, str]], unit: str, *, decimal_commas: bool = False, **options: Any
) -> np.ndarray:
    """Numbered lines as a float64 table. An error names the line."""
    last = None

    def track() -> Iterator[str]:
        nonlocal last
        for last in lines:
            yield last[1].replace(",", ".") if decimal_commas else last[1]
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


def _find_layout(lines: list[str]) -> _Layout | None:
    for index, line in enumerate(lines):
        if header := _header(line):
            if _header(next((text for text in lines[index + 1 :] if text.strip(_BLANK)), "")):
                continue  # a title that mentions x, y and z
            delimiter, names = header
            return _Layout(index + 1, delimiter, len(names), names)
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


def _rows(file: TextIO, layout: _Layout, counts: list[int]) -> Iterator[tuple[int, str]]:
    """The rows with their line numbers. Lines that count the points, as in PTS, go to `counts`."""
    unseen = {".", ","}  # as decimal marks
    for number, line in islice(enumerate(file, 1), layout.start, None):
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

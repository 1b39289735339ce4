"""Tables as text, with or without a header, as programs and spreadsheets save them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from ..cloud import Units
from .columns import Table, are_whole
from .decoding import decode, lines_of
from .headerless import name_by_content
from .names import XYZ, is_known
from .text_layout import BLANK, DEGREE, Layout, find_layout, is_number, is_of_table, split

_HEAD = 1 << 16  # characters in which the table must start


def read(path: Path, *, seven: tuple[str, ...] | None = None) -> Table:
    """`seven` is the custom for what follows x, y and z in seven columns that have no header."""
    content = decode(path.read_bytes())
    layout = find_layout([line.rstrip("\n") for line in lines_of(content[:_HEAD])])
    if layout is None:
        raise ValueError("found neither a header with x, y and z nor a row of numbers")
    # Columns that we have no use for may hold anything, such as a name.
    lenient = {index: _number for index, name in enumerate(layout.names or ()) if not is_known(name)}
    counts: list[int] = []
    rows = _rows(content, layout, counts)
    first = list(islice(rows, 1))
    if first and layout.names and (width := len(split(first[0][1], layout.delimiter))) != layout.width:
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
    result.degrees = DEGREE in (x, y)
    if horizontal := x or y:
        result.units = Units(horizontal, z or horizontal)
    return result


def read_numbers(path: Path) -> np.ndarray:
    """Rows of numbers and nothing else."""
    lines = enumerate(lines_of(decode(path.read_bytes())), 1)
    return parse_numbers(((number, line) for number, line in lines if line.strip(BLANK)), "line")


def holds_table(path: Path) -> bool:
    """Whether a text file is meant as a table, unlike a licence or a list of names."""
    return any(map(is_of_table, head(path)))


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
        # Without `encoding`, NumPy 1 hands bytes to the converters.
        return np.loadtxt(track(), comments=None, ndmin=2, encoding=None, **options)
    except EOFError:
        raise ValueError("it holds no points") from None
    except ValueError as error:
        assert last is not None
        cause = str(error).split(" at row")[0]
        raise ValueError(f"{unit} {last[0]}, {last[1].strip()[:80]!r}: {cause}") from None


def _has_gap(line: str, delimiter: str) -> bool:
    return 2 * delimiter in f"{delimiter}{line}{delimiter}".replace(" ", "").replace('"', "")


def _rows(text: str, layout: Layout, counts: list[int]) -> Iterator[tuple[int, str]]:
    """The rows with their line numbers. Lines that count the points, as in PTS, go to `counts`."""
    unseen = {".", ","}  # as decimal marks
    for number, line in islice(enumerate(lines_of(text), 1), layout.start, None):
        content = line.strip(BLANK)
        if not content or content.startswith(("# ", "//")):  # but "#N/A" is a spreadsheet's error
            continue
        if content.isdecimal() and line.lstrip(' "').startswith(content):  # and no row that lacks x, y and z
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
            unseen.difference_update(*filter(is_number, split(line, layout.delimiter)))
            if not unseen:
                raise ValueError("the numbers have both points and commas, so either may separate thousands")


def _number(cell: str) -> float:
    return float(cell) if is_number(cell) and "," not in cell else np.nan

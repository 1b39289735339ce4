"""What PLY and PCD share: a text header, then rows of a declared type, in binary or as text."""

from __future__ import annotations

import re
from itertools import chain

import numpy as np

from .decoding import decode, lines_of
from .text import parse_numbers

_HEADER_BYTES = 1 << 16


def split_header(content: bytes, binary: re.Pattern[bytes], last: str) -> tuple[list[str], bytes | list[str]]:
    """The header's lines, of which the last starts with the word `last`, and the bytes or the lines after it.

    `binary` matches the whole header of a file that goes on in binary. Empty lines are left out.
    """
    found = binary.match(content[:_HEADER_BYTES])
    stripped = (line.strip(" \t\n\0") for line in lines_of(decode(found[0] if found else content)))
    lines = [line for line in stripped if line and not line.isspace()]
    if found:
        return lines, content[found.end() :]
    end = next((index for index, line in enumerate(lines, 1) if line.split()[0].lower() == last), len(lines))
    return lines[:end], lines[end:]


def count(word: str) -> int:
    if not word.isdecimal():
        raise ValueError(f"expected a count in the header, found {word!r}")
    return int(word)


def require(promised: int, held: int, unit: str) -> None:
    if promised > held:
        raise ValueError(f"it is truncated: the header promises {promised:,} {unit}, but {held:,} are there")


def binary_rows(body: bytes, dtype: np.dtype, rows: int, start: int = 0) -> np.ndarray:
    require(start + rows * dtype.itemsize, len(body), "bytes")
    return np.frombuffer(body, dtype, rows, start)


def text_rows(lines: list[str], dtype: np.dtype) -> np.ndarray:
    table = parse_numbers(enumerate(lines, 1), "data row")
    names = dtype.names or ()
    widths = [int(np.prod(dtype[name].shape)) for name in names]
    if table.shape[1] != sum(widths):
        raise ValueError(f"the header promises {sum(widths)} values a row, but there are {table.shape[1]}")
    rows = np.empty(len(table), dtype)
    for name, values in zip(names, np.hsplit(table, np.cumsum(widths)[:-1]), strict=True):
        rows[name] = converted(values, dtype[name].base).reshape(rows[name].shape)
    return rows


def ragged_rows(lines: list[str], unit: str) -> tuple[np.ndarray, np.ndarray]:
    """All numbers of lines that differ in length, and how many each line has."""
    widths = np.array([len(line.split()) for line in lines])
    if (widths == widths[0]).all():
        return parse_numbers(enumerate(lines, 1), unit).ravel(), widths
    words = ([(number, word) for word in line.split()] for number, line in enumerate(lines, 1))
    return parse_numbers(chain.from_iterable(words), unit).ravel(), widths


def converted(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    result = values.astype(dtype)
    if dtype.kind != "f" and (result != values).any():
        raise ValueError(f"{values[result != values][0]} does not fit its type, {dtype}")
    return result

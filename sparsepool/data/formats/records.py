"""What PLY and PCD share: a text header, then rows of a declared type, in binary or as text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from .text import parse_numbers

_LONGEST_LINE = 1 << 16


def header_lines(file: BinaryIO) -> Iterator[list[str]]:
    """The words of each line that has any. The file's position stays at the end of the last line given."""
    while line := file.readline(_LONGEST_LINE):
        if b"\r" in line.strip():
            raise ValueError("its header's lines end in a bare CR. Save it with LF or CRLF")
        if words := line.decode("utf-8-sig", errors="replace").split():
            yield words


def text_lines(body: bytes) -> list[str]:
    return [line for line in body.decode("latin-1").splitlines() if line.strip()]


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
    if not lines:
        return np.empty(0, dtype)
    table = parse_numbers(enumerate(lines, 1), "data row")
    names = dtype.names or ()
    widths = [int(np.prod(dtype[name].shape)) for name in names]
    if table.shape[1] != sum(widths):
        raise ValueError(f"the header promises {sum(widths)} values a row, but there are {table.shape[1]}")
    rows = np.empty(len(table), dtype)
    for name, values in zip(names, np.hsplit(table, np.cumsum(widths)[:-1]), strict=True):
        values = values.reshape(rows[name].shape)
        rows[name] = values
        if rows[name].dtype.kind != "f" and (rows[name] != values).any():
            raise ValueError(f"{values[rows[name] != values][0]} does not fit its type, {rows[name].dtype}")
    return rows

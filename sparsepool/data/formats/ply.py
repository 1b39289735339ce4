"""PLY, as text or binary. Only the vertices are kept."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from . import records
from .columns import Columns

_NAMES = {
    "i1": "char", "u1": "uchar", "i2": "short", "u2": "ushort", "i4": "int", "u4": "uint",
    "f4": "float", "f8": "double",
}  # fmt: skip
_TYPES = {name: code for code, name in _NAMES.items()}
_TYPES |= {np.dtype(code).name: code for code in (*_NAMES, "i8", "u8")}
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}


@dataclass
class _Element:
    name: str
    rows: int
    # Name, type, and for a list the type of its length.
    properties: list[tuple[str, np.dtype, np.dtype | None]] = field(default_factory=list)


def read(path: Path) -> Columns:
    with path.open("rb") as file:
        is_text, elements = _read_header(file)
        body = file.read()
    names = [element.name for element in elements]
    if "vertex" not in names:
        raise ValueError("it has no vertex element")
    place = names.index("vertex")
    vertex = elements[place]
    if not vertex.properties or any(length is not None for _, _, length in vertex.properties):
        raise ValueError("its vertices must have properties, and none that is a list")
    dtype = np.dtype([(name, kind) for name, kind, _ in vertex.properties])

    if is_text:
        lines = records.text_lines(body)
        records.require(sum(element.rows for element in elements), len(lines), "rows")
        start = sum(element.rows for element in elements[:place])
        end = start + vertex.rows
        rows = records.text_rows(lines[start:end], dtype)
        surplus = end < len(lines) and len(lines[end].split()) == len(vertex.properties)
    else:
        starts = [0]
        for element in elements:
            starts.append(_skip(element, body, starts[-1]))
        rows = records.binary_rows(body, dtype, vertex.rows, starts[place])
        surplus = bool(body[starts[-1] :].strip())
    if surplus and not any(element.rows for element in elements[place + 1 :]):
        raise ValueError(f"it holds more than the {vertex.rows:,} vertices that its header promises")
    return {name: rows[name] for name, _, _ in vertex.properties}


def write(path: Path, columns: Columns) -> None:
    """Write the columns as the vertices of a binary file."""
    rows = np.rec.fromarrays(
        list(columns.values()), [(name, column.dtype.newbyteorder("<")) for name, column in columns.items()]
    )
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(rows)}"]
    header += [f"property {_NAMES[column.dtype.str[1:]]} {name}" for name, column in columns.items()]
    with path.open("wb") as file:
        file.write("\n".join([*header, "end_header\n"]).encode())
        rows.tofile(file)


def _read_header(file: BinaryIO) -> tuple[bool, list[_Element]]:
    lines = ([word.lower() for word in words] for words in records.header_lines(file))
    if next(lines, None) != ["ply"]:
        raise ValueError("it is no PLY file: the first line is not 'ply'")
    order, elements = None, []
    for words in lines:
        match words:
            case ["comment" | "obj_info", *_]:
                pass
            case ["format", encoding, _] if encoding in _BYTE_ORDERS:
                order = _BYTE_ORDERS[encoding]
            case ["element", name, rows]:
                elements.append(_Element(name, records.count(rows)))
            case ["property", kind, name] if order and elements and kind in _TYPES:
                elements[-1].properties.append((name, np.dtype(order + _TYPES[kind]), None))
            case ["property", "list", length, kind, name] if (
                order and elements and kind in _TYPES and _TYPES.get(length, "f")[0] != "f"
            ):
                unsigned = np.dtype(f"{order}u{_TYPES[length][1]}")
                elements[-1].properties.append((name, np.dtype(order + _TYPES[kind]), unsigned))
            case ["end_header"]:
                return order == "=", elements
            case _:
                raise ValueError(f"cannot understand the header line {' '.join(words)[:60]!r}")
    raise ValueError("it is truncated: the header has no end")


def _skip(element: _Element, body: bytes, start: int) -> int:
    """Where a binary element ends."""
    least = sum((kind if length is None else length).itemsize for _, kind, length in element.properties)
    records.require(start + element.rows * least, len(body), "bytes")
    if element.rows * least == 0:
        return start

    # Nearly always all rows are laid out like the first, as in a mesh of triangles.
    end, lengths = _skip_row(element, body, start)
    size = end - start
    if start + element.rows * size <= len(body):
        rows = np.frombuffer(body, np.uint8, element.rows * size, start).reshape(-1, size)
        if (rows[:, lengths] == rows[0, lengths]).all():
            return start + rows.size
    for _ in range(element.rows - 1):
        end, _ = _skip_row(element, body, end)
    return end


def _skip_row(element: _Element, body: bytes, start: int) -> tuple[int, list[int]]:
    """Where a row ends, and which of its bytes are the lengths of lists."""
    end, lengths = start, list[int]()
    for _, kind, length in element.properties:
        items = 1
        if length is not None:
            items = int(records.binary_rows(body, length, 1, end)[0])
            lengths += range(end - start, end - start + length.itemsize)
            end += length.itemsize
        end += items * kind.itemsize
    records.require(end, len(body), "bytes")
    return end, lengths

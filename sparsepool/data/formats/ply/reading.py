"""From a PLY file to its elements, and from those to columns."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from pathlib import Path

import numpy as np

from .. import records
from ..columns import Table
from ..mesh import vertex_normals
from ..names import NORMAL, RGB, XYZ, standard_names
from .elements import TYPE_NAMES, Element, Lists, Ply, at_every_byte, places

_TYPES = {name: code for code, name in TYPE_NAMES.items()}
_TYPES |= {np.dtype(code).name: code for code in (*TYPE_NAMES, "i8", "u8")}
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_BINARY_HEADER = re.compile(rb"(?is).*?\n[ \t]*format[ \t]+binary.*?\n[ \t]*end_header[ \t\r]*\n")
_HEADER_BYTES = 1 << 16


def read(path: Path, *, normals: bool = True) -> Table:
    """The vertices. A mesh that stores no `normals` gets them from its faces."""
    ply = load(path)
    painted = set(ply.predicted).intersection(RGB)  # by class, which would give a model the answer
    properties = {name.lower(): values for name, values in ply.vertices.properties.items()}
    columns = {n: v for n, v in properties.items() if isinstance(v, np.ndarray) and n not in painted}
    standard = dict(zip(standard_names(columns), columns, strict=True))
    stored = [standard[name] for name in NORMAL if name in standard]
    if normals and set(XYZ) <= set(standard) and not any(columns[name].any() for name in stored):
        points = np.stack([columns[standard[axis]] for axis in XYZ]).astype(np.float64)
        if (faces := _faces(ply)) and (found := vertex_normals(points, *faces)) is not None:
            columns = {name: column for name, column in columns.items() if name not in stored}
            columns.update(zip(NORMAL, found, strict=True))
    return Table(columns)


def load_header(path: Path) -> Ply:
    """The file's elements, with properties of the right types but no rows."""
    with path.open("rb") as file:
        lines, _ = records.split_header(file.read(_HEADER_BYTES), _BINARY_HEADER, "end_header")
    return _parse_header(lines)[0]


def load(path: Path) -> Ply:
    lines, body = records.split_header(path.read_bytes(), _BINARY_HEADER, "end_header")
    ply, is_text = _parse_header(lines)
    if is_text == isinstance(body, bytes):
        raise ValueError("its header names one format, but the rest is in another")
    vertices, start = ply.vertices, 0
    if not vertices.properties:
        raise ValueError("its vertices have no properties")
    if isinstance(body, bytes):
        for element in ply.elements:
            start = _fill_from_bytes(element, body, start)
        surplus = bool(body[start:].strip())
    else:
        records.require(sum(element.rows for element in ply.elements), len(body), "rows")
        for element in ply.elements:
            _fill_from_text(element, body[start : start + element.rows])
            start += element.rows
        surplus = start < len(body) and len(body[start].split()) == len(vertices.properties)
    if surplus and [vertices, *(element for element in ply.elements if element.rows)][-1] is vertices:
        raise ValueError(f"it holds more than the {vertices.rows:,} vertices that its header promises")
    return ply


def _faces(ply: Ply) -> Lists | None:
    for element in ply.elements:
        for name, values in element.properties.items():
            is_face = element.name.lower() == "face" and name.lower() in ("vertex_indices", "vertex_index")
            if is_face and isinstance(values, Lists):
                return values
    return None


def _parse_header(lines: list[str]) -> tuple[Ply, bool]:
    if not lines or lines[0].lower() != "ply":
        raise ValueError("it is no PLY file: the first line is not 'ply'")
    order, ply = "", Ply([])

    def add(name: str, values: np.ndarray | Lists) -> None:
        if name.lower() in map(str.lower, ply.elements[-1].properties):
            raise ValueError(f"more than one property is named {name!r}")
        ply.elements[-1].properties[name] = values

    for line in lines[1:]:
        words = line.split()
        match [word.lower() for word in words]:
            case ["comment" | "obj_info", *_]:
                ply.comments.append(line)
            case ["format", encoding, _] if encoding in _BYTE_ORDERS:
                order = _BYTE_ORDERS[encoding]
            case ["element", _, rows]:
                ply.elements.append(Element(words[1], records.count(rows)))
            case ["property", kind, _] if order and ply.elements and kind in _TYPES:
                add(words[2], np.empty(0, order + _TYPES[kind]))
            case ["property", "list", length, kind, _] if (
                order and ply.elements and kind in _TYPES and _TYPES.get(length, "f")[0] != "f"
            ):
                add(words[4], Lists(np.empty(0, order + _TYPES[length]), np.empty(0, order + _TYPES[kind])))
            case ["end_header"]:
                return ply, order == "="
            case _:
                raise ValueError(f"cannot understand the header line {line[:60]!r}")
    raise ValueError("it is truncated: the header has no end")


def _fill_from_text(element: Element, lines: list[str]) -> None:
    if not lines or not element.properties:
        return
    plain = {
        name: values.dtype for name, values in element.properties.items() if isinstance(values, np.ndarray)
    }
    if len(plain) == len(element.properties):
        rows = records.text_rows(lines, np.dtype(list(plain.items())))
        element.properties = {name: rows[name] for name in plain}
        return
    numbers, widths = records.ragged_rows(lines, f"{element.name} row")
    ends = np.cumsum(widths)

    def take(where: np.ndarray, dtype: np.dtype) -> np.ndarray:
        return records.converted(numbers[where], dtype)

    _gather(element, ends - widths, ends, take, lambda dtype: 1)


def _fill_from_bytes(element: Element, body: bytes, start: int) -> int:
    """Returns where the element ends."""
    firsts = [v.lengths if isinstance(v, Lists) else v for v in element.properties.values()]
    least = sum(values.itemsize for values in firsts)
    records.require(start + element.rows * least, len(body), "bytes")
    if element.rows * least == 0:
        return start
    # Nearly always all rows are laid out like the first, as in a mesh of triangles.
    if (end := _fill_uniform(element, body, start)) is not None:
        return end
    bounds = np.array(_row_bounds(element, body, start))

    def take(where: np.ndarray, dtype: np.dtype) -> np.ndarray:
        return at_every_byte(body, dtype)[where]

    _gather(element, bounds[:-1], bounds[1:], take, lambda dtype: dtype.itemsize)
    return int(bounds[-1])


def _fill_uniform(element: Element, body: bytes, start: int) -> int | None:
    size = _row_bounds(Element(element.name, 1, element.properties), body, start)[1] - start
    if start + element.rows * size > len(body):
        return None
    rows = np.frombuffer(body, np.uint8, element.rows * size, start).reshape(-1, size)
    found: dict[str, np.ndarray | Lists] = {}

    def take(dtype: np.dtype, width: int = 1) -> np.ndarray:
        nonlocal rows
        taken, rows = np.hsplit(rows, [width * dtype.itemsize])
        return taken.view(dtype).reshape(-1)

    for name, empty in element.properties.items():
        if isinstance(empty, Lists):
            lengths = take(empty.lengths.dtype)
            if (lengths != lengths[0]).any() or lengths[0] < 0:
                return None
            found[name] = Lists(lengths, take(empty.values.dtype, int(lengths[0])))
        else:
            found[name] = take(empty.dtype)
    element.properties = found
    return start + element.rows * size


def _row_bounds(element: Element, body: bytes, end: int) -> list[int]:
    """Where each row starts, and where the last ends."""
    lists, plain = [], 0  # for each list: the bytes before it, its length's format, a value's bytes
    for values in element.properties.values():
        if isinstance(values, Lists):
            kind = values.lengths.dtype
            length = struct.Struct(kind.str[0].replace("|", "<") + "BH I   Q"[kind.itemsize - 1])
            lists.append((plain, length.unpack_from, length.size, values.values.itemsize))
        plain = 0 if isinstance(values, Lists) else plain + values.itemsize
    bounds = [end]
    try:
        for _ in range(element.rows):
            for before, unpack, size, step in lists:
                end += before + size + unpack(body, end + before)[0] * step
            end += plain
            bounds.append(end)
    except (struct.error, OverflowError):
        end = max(end, len(body) + 1)
    records.require(end, len(body), "bytes")
    return bounds


def _gather(
    element: Element,
    at: np.ndarray,
    ends: np.ndarray,
    take: Callable[[np.ndarray, np.dtype], np.ndarray],
    step: Callable[[np.dtype], int],
) -> None:
    """Fill the properties from rows of different lengths, which start `at` these places."""

    def advance(sizes: np.ndarray | int) -> np.ndarray:
        nonlocal at
        start, at = at, at + sizes
        if (wrong := (at > ends) | (at < start)).any():
            raise ValueError(
                f"{element.name} row {wrong.argmax() + 1} has fewer values than the header promises"
            )
        return start

    for name, empty in element.properties.items():
        if isinstance(empty, Lists):
            lengths = take(advance(step(empty.lengths.dtype)), empty.lengths.dtype)
            counts, size = lengths.astype(np.int64), step(empty.values.dtype)
            values = take(places(advance(counts * size), counts, size), empty.values.dtype)
            element.properties[name] = Lists(lengths, values)
        else:
            element.properties[name] = take(advance(step(empty.dtype)), empty.dtype)
    if element.name.lower() == "vertex" and (at < ends).any():
        raise ValueError(f"vertex row {(at < ends).argmax() + 1} has more values than the header promises")

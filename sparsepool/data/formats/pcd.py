"""PCD, the Point Cloud Library's format: text, binary or compressed."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from . import records
from .columns import Table

_KEYS = ("version", "fields", "size", "type", "count", "width", "height", "viewpoint", "points", "data")
_TYPES = ("f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")
_BINARY_HEADER = re.compile(rb"(?is).*?\n[ \t]*data[ \t]+binary\w*[ \t\r]*\n")
_BEST_LZF_RATIO = 88  # three bytes repeat at most 264


def read(path: Path) -> Table:
    lines, body = records.split_header(path.read_bytes(), _BINARY_HEADER, "data")
    header = _parse_header(lines)
    dtype = _row_type(header)
    if "points" in header:
        size = records.count(header["points"][0])
    else:
        size = records.count(header.get("width", [""])[0]) * records.count(header.get("height", ["1"])[0])
    if size == 0:
        raise ValueError("it holds no points")

    encoding = header["data"][0]
    if isinstance(body, list):
        if encoding != "ascii":
            raise ValueError(
                f"expected DATA ascii, or binary data after a header in ASCII, found {encoding!r}"
            )
        records.require(size, len(body), "rows")
        if len(body) > size:
            raise ValueError(f"the header promises {size:,} rows, but there are {len(body):,}")
        rows = records.text_rows(body, dtype)
    elif encoding == "binary":
        rows = records.binary_rows(body, dtype, size)
    elif encoding == "binary_compressed":
        rows = _decompress(body, dtype, size)
    else:
        raise ValueError(f"DATA must be ascii, binary or binary_compressed, found {encoding!r}")

    columns = {name: rows[f"f{index}"] for index, name in enumerate(header["fields"]) if name != "_"}
    for name in ("rgb", "rgba"):
        if name in columns and columns[name].ndim == 1 and columns[name].itemsize == 4:
            blue, green, red, _ = columns.pop(name).copy().view(np.uint8).reshape(-1, 4).T
            columns.update(red=red, green=green, blue=blue)
    return Table(columns)


def _parse_header(lines: list[str]) -> dict[str, list[str]]:
    header = {}
    for line in lines:
        key, *values = line.lower().split()
        if key.startswith("#"):
            continue
        if key not in _KEYS or not values:
            raise ValueError(f"expected a line of a PCD header, found {line[:60]!r}")
        header[key] = values
        if key == "data":
            return header
    raise ValueError("it is truncated: the header has no DATA line")


def _row_type(header: dict[str, list[str]]) -> np.dtype:
    """Fields are named by their place, because padding fields share one name."""
    names, sizes, kinds = (header.get(key, []) for key in ("fields", "size", "type"))
    counts = [records.count(word) for word in header.get("count", ["1"] * len(names))]
    if not 0 < len(names) == len(sizes) == len(kinds) == len(counts):
        raise ValueError("FIELDS, SIZE, TYPE and COUNT must each have one entry a field")
    fields = []
    for index, (name, kind, size, count) in enumerate(zip(names, kinds, sizes, counts, strict=True)):
        if kind + size not in _TYPES or not 0 < count < 1 << 16:
            raise ValueError(f"field {name} cannot have TYPE {kind}, SIZE {size} and COUNT {count}")
        if name != "_" and name in names[:index]:
            raise ValueError(f"more than one field is named {name!r}")
        fields.append((f"f{index}", f"<{kind}{size}", (count,) if count > 1 else ()))
    return np.dtype(fields)


def _decompress(body: bytes, dtype: np.dtype, size: int) -> np.ndarray:
    import lzf

    packed, unpacked = records.binary_rows(body, np.dtype("<u4"), 2).tolist()
    records.require(8 + packed, len(body), "bytes")
    records.require(size * dtype.itemsize, min(unpacked, packed * _BEST_LZF_RATIO), "bytes")
    data = lzf.decompress(body[8 : 8 + packed], size * dtype.itemsize)
    if data is None:
        raise ValueError("its compressed data is damaged, or holds more than the header says")
    rows, start = np.empty(size, dtype), 0
    for name in dtype.names or ():  # one whole field after another
        rows[name] = records.binary_rows(data, dtype[name], size, start)
        start += size * dtype[name].itemsize
    return rows

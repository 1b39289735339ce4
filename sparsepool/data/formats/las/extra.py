"""Extra bytes: the fields that follow the standard ones in each row, and their descriptors."""

from __future__ import annotations

import struct
from typing import NamedTuple

import numpy as np

from ..decoding import decode
from .container import EXTRA_BYTES, Container
from .points import point_format

NAME_BYTES = 32
# Type, options, name; then three slots each for no-data, minimum, maximum, scale and offset; a description.
_DESCRIPTOR = struct.Struct("<2xBB32s4x24s48x24s24s32x")
_TYPES = ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8")  # from 1; 0 is plain bytes
_NO_DATA, _SCALE, _OFFSET = 1, 8, 16


class Field(NamedTuple):
    name: str
    span: slice  # of a row's bytes
    descriptor: bytes

    def values(self, spans: np.ndarray) -> np.ndarray:
        """From its bytes of each row: `[N]` or `[N, width]`, scaled, and NaN where there is "no data"."""
        kind, options, _, no_data, scale, offset = _DESCRIPTOR.unpack(self.descriptor)
        values = raw = spans.view(_layout(kind, options)[0])
        if kind:
            width = raw.shape[1]
            if options & _SCALE:
                values = values * np.frombuffer(scale, "<f8", width)
            if options & _OFFSET:
                values = values + np.frombuffer(offset, "<f8", width)
            if options & _NO_DATA:
                missing = raw == np.frombuffer(no_data, f"<{raw.dtype.kind}8", width).astype(raw.dtype)
                values = np.where(missing, np.nan, values) if missing.any() else values
        return values[:, 0] if values.shape[1] == 1 else values


def fields(las: Container) -> list[Field]:
    """Fields that cover all extra bytes. Some writers add a record for each field, or repeat the record."""
    start, end = point_format(las).size, las.header.get("point_size")
    size, found = _DESCRIPTOR.size, list[Field]()
    bodies = dict.fromkeys(las.bodies(EXTRA_BYTES))
    for descriptor in (
        body[at : at + size] for body in bodies for at in range(0, len(body) - size + 1, size)
    ):
        kind, options, name, *_ = _DESCRIPTOR.unpack(descriptor)
        dtype, width = _layout(kind, options)
        if not 0 < width * dtype.itemsize <= end - start:
            break
        found.append(
            Field(decode(name.split(b"\0")[0]), slice(start, start + width * dtype.itemsize), descriptor)
        )
        start = found[-1].span.stop
    for number, first in enumerate(range(start, end, 255)):
        name, width = f"ExtraBytes{number or ''}", min(255, end - first)
        found.append(Field(name, slice(first, first + width), _descriptor(name, 0, width)))
    return found


def storable(values: np.ndarray) -> np.ndarray:
    code = values.dtype.str[1:]
    return np.ascontiguousarray(values, "<" + (code if code in _TYPES else "u1" if code == "b1" else "f8"))


def describe(name: str, dtype: np.dtype) -> bytes:
    return _descriptor(name, _TYPES.index(dtype.str[1:]) + 1, 0)


def _descriptor(name: str, kind: int, options: int) -> bytes:
    return _DESCRIPTOR.pack(kind, options, name.encode(), b"", b"", b"")


def _layout(kind: int, options: int) -> tuple[np.dtype, int]:
    """The type and the number of a field's values. Types from 11 and from 21 are pairs and triples."""
    if kind == 0 or kind > 30:
        return np.dtype("u1"), 0 if kind else options
    width, index = divmod(kind - 1, len(_TYPES))
    return np.dtype("<" + _TYPES[index]), width + 1

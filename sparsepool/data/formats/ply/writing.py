"""Writing binary PLY."""

from __future__ import annotations

from typing import BinaryIO

import numpy as np

from .elements import TYPE_NAMES, Element, Lists, Ply, at_every_byte, places


def write(file: BinaryIO, ply: Ply) -> None:
    header, elements = ["ply", "format binary_little_endian 1.0", *ply.comments], []
    for element in ply.elements:
        header.append(f"element {element.name} {element.rows}")
        elements.append(Element(element.name, element.rows))
        for name, values in element.properties.items():
            parts = [_storable(part) for part in (values if isinstance(values, Lists) else [values])]
            kinds = " ".join(TYPE_NAMES[part.dtype.str[1:]] for part in parts)
            header.append(f"property {'list ' * (len(parts) - 1)}{kinds} {name}")
            elements[-1].properties[name] = Lists(*parts) if len(parts) > 1 else parts[0]
    file.write("\n".join([*header, "end_header\n"]).encode())
    for element in elements:
        if element.rows and element.properties:
            file.write(_packed(element))


def _storable(values: np.ndarray) -> np.ndarray:
    """PLY has no booleans, no 16-bit floats and no 64-bit integers."""
    code = values.dtype.str[1:]
    if code not in TYPE_NAMES:
        fits = values.dtype.kind in "iu" and (values.astype(np.int32) == values).all()
        code = "u1" if values.dtype.kind == "b" else "i4" if fits else "f8"
    return values.astype("<" + code, copy=False)


def _packed(element: Element) -> bytearray | memoryview:
    plain = [values for values in element.properties.values() if isinstance(values, np.ndarray)]
    if len(plain) == len(element.properties):
        return np.rec.fromarrays(plain).view(np.uint8).data

    def sizes(values: np.ndarray | Lists) -> np.ndarray:
        if isinstance(values, Lists):
            return values.lengths.astype(np.int64) * values.values.itemsize + values.lengths.itemsize
        return np.full(element.rows, values.itemsize)

    row_sizes = sum(map(sizes, element.properties.values()), np.zeros(element.rows, np.int64))
    packed, at = bytearray(row_sizes.sum()), np.cumsum(row_sizes) - row_sizes
    for values in element.properties.values():
        first = values.lengths if isinstance(values, Lists) else values
        at_every_byte(packed, first.dtype)[at] = first
        if isinstance(values, Lists):
            where = places(at + first.itemsize, first.astype(np.int64), values.values.itemsize)
            at_every_byte(packed, values.values.dtype)[where] = values.values
        at += sizes(values)
    return packed

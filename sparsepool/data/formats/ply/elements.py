"""A PLY file in memory."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..names import XYZ

TYPE_NAMES = {
    "i1": "char", "u1": "uchar", "i2": "short", "u2": "ushort", "i4": "int", "u4": "uint",
    "f4": "float", "f8": "double",
}  # fmt: skip
_PREDICTED = "comment sparsepool predicted"


class Lists(NamedTuple):
    """A list for each row, one after another."""

    lengths: np.ndarray
    values: np.ndarray


@dataclass
class Element:
    name: str
    rows: int
    properties: dict[str, np.ndarray | Lists] = field(default_factory=dict)


@dataclass
class Ply:
    elements: list[Element]
    comments: list[str] = field(default_factory=list)  # whole lines of the header

    @property
    def vertices(self) -> Element:
        """The element "vertex", or else the first with x, y and z: DALES calls it "testing"."""
        named = [element for element in self.elements if element.name.lower() == "vertex"]
        named += [e for e in self.elements if set(map(str.lower, e.properties)).issuperset(XYZ)]
        if not named:
            raise ValueError("it has no vertex element, nor another with x, y and z")
        return named[0]

    @property
    def predicted(self) -> list[str]:
        """The properties that a model filled."""
        marks = [line.removeprefix(_PREDICTED) for line in self.comments if line.startswith(_PREDICTED)]
        return " ".join(marks).split()

    @predicted.setter
    def predicted(self, names: list[str]) -> None:
        self.comments = [line for line in self.comments if not line.startswith(_PREDICTED)]
        self.comments.append(" ".join([_PREDICTED, *names]))


def at_every_byte(buffer: bytes | bytearray, dtype: np.dtype) -> np.ndarray:
    """A view whose entry `i` is the value that starts at byte `i`."""
    return np.ndarray(max(len(buffer) - dtype.itemsize + 1, 0), dtype, buffer, strides=(1,))


def places(starts: np.ndarray, lengths: np.ndarray, step: int) -> np.ndarray:
    """Where each value lies, of lists with these starts and lengths."""
    before = np.cumsum(lengths) - lengths
    return np.repeat(starts - before * step, lengths) + np.arange(lengths.sum()) * step

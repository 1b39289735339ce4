"""Sites and index tables, as the operators take them. csrc/interface/rules.h describes their memory."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Axes = tuple[int, ...]
# Optional in a schema, but a tensor wherever code reads it.
if TYPE_CHECKING:
    OptionalTensor = Any
else:
    OptionalTensor = Tensor | None

INT32 = range(-(2**31), 2**31)
# Twins and fakes need these two of csrc/interface/rules.h where nothing is compiled. A test compares them.
TILE_SLOTS, TABLE_PADDING = 64, 256


class Geometry(NamedTuple):
    """Offset j of coarse site o meets the fine site `o * stride - padding + j * dilation`."""

    size: Axes
    stride: Axes
    padding: Axes
    dilation: Axes

    @property
    def offsets(self) -> int:
        return math.prod(self.size)

    @property
    def spans(self) -> Axes:
        """How far the last offset lies from the first."""
        return tuple([(size - 1) * step for size, step in zip(self.size, self.dilation, strict=True)])

    @property
    def is_centred(self) -> bool:
        """Whether the offsets, read backwards, are their own opposites."""
        for size, stride, pad, step in zip(*self, strict=True):
            if stride != 1 or (size - 1) * step != 2 * pad:
                return False
        return True

    def most_reached(self, transposed: bool) -> int:
        """The most output sites that one input site can reach."""
        if transposed:
            return self.offsets
        axes = zip(self.size, self.stride, self.dilation, strict=True)
        return math.prod([-(-size // (stride // math.gcd(stride, step))) for size, stride, step in axes])


class Box(NamedTuple):
    """The cells `low <= site <= high`, batch index first."""

    low: Axes
    extent: Axes
    # A tensor that version 0.1 pickled has a box without these, which nothing reads.
    high: Axes = ()
    cells: int = 0

    @staticmethod
    def of(bounds: Sequence[int]) -> "Box":
        width = len(bounds) // 2
        low, high = tuple(bounds[:width]), tuple(bounds[width : 2 * width])
        extent = tuple(
            [last - first + 1 if last >= first else 0 for first, last in zip(low, high, strict=True)]
        )
        return Box(low, extent, high, math.prod(extent))

    def bounds(self) -> Tensor:
        """The box as sites carry it: each column's least value, each one's greatest, and 0 repeats."""
        return torch.from_numpy(np.array([*self.low, *self.high, 0], dtype=np.int32))

    def check(self, name: str) -> "Box":
        low, _, high, cells = self
        if min(low) < INT32.start or max(high) >= INT32.stop:
            raise ValueError(f"{name} run from {low} to {high}, but must fit int32.")
        if cells >= 2**62:
            raise ValueError(f"{name} run from {low} to {high}, a box of {cells} cells; the limit is 2^62.")
        return self


class Sorted(NamedTuple):
    coords: Tensor  # [N, 1 + D], ascending
    order: Tensor | None  # [N]: the row that each came from; None if none moved


class Groups(NamedTuple):
    """Group g has the rows `order[starts[g] : starts[g + 1]]`. In Links, all three may be None."""

    order: OptionalTensor  # int32 [entries], no row twice
    starts: OptionalTensor  # int32 [groups + 1]
    owners: OptionalTensor  # int32 [rows]: each row's group, or any other number if it has none


class Table(NamedTuple):
    """The input row under each kernel offset of each slot. A slot is an output site."""

    neighbors: Tensor | None  # [offsets, pitch]: input row or -1
    # A table that is cut into tiles has these two. In a plain one the slots are the sites in sorted order.
    rows: Tensor | None  # [slots]: the output row of each
    used: Tensor | None  # A bit for each offset that a tile uses. Under the others it is unwritten.


class Pairs(NamedTuple):
    """A table as lists of (fine row, coarse row), one for each offset. On a GPU, symmetric links list only
    the offsets up to the centre."""

    fine: Tensor | None
    coarse: Tensor | None
    starts: Tensor | None  # int64 [lists + 1]


NO_GROUPS, NO_TABLE, NO_PAIRS = Groups(None, None, None), Table(None, None, None), Pairs(None, None, None)


class Links(NamedTuple):
    """All that a layer and its gradients read of the sites.

    The tables were planned for them. An operator that lacks one searches the sites for it, and keeps nothing.
    """

    inputs: Sorted
    outputs: Sorted
    table: Table
    reverse: Table  # From the outputs to the inputs, for the input gradient.
    pairs: Pairs
    sums: Groups  # With `repeats`: the rows of each repeated site.
    geometry: Geometry
    transposed: bool  # Whether the inputs are the coarse sites.
    # The outputs are the inputs, under a centred kernel. Without repeats, `table` is not transposed and
    # serves both ways, with its offsets reversed.
    submanifold: bool
    repeats: bool  # Whether rows of a submanifold layer may share a site.


def pitch_of(slots: int) -> int:
    return (slots + TABLE_PADDING - 1) // TABLE_PADDING * TABLE_PADDING

"""What the rules kernels take and make. Each type mirrors its namesake in csrc/interface/rules.h."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

Axes = tuple[int, ...]


class Geometry(NamedTuple):
    """Offset j of coarse site o meets the fine site `o * stride - padding + j * dilation`."""

    size: Axes
    stride: Axes
    padding: Axes
    dilation: Axes

    @property
    def offsets(self) -> int:
        return math.prod(self.size)

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def most_reached(self, transposed: bool) -> int:
        """The most output sites that one input site can reach."""
        if transposed:
            return self.offsets
        axes = zip(self.size, self.stride, self.dilation, strict=True)
        return math.prod(
            -(-size // (stride // math.gcd(stride, dilation))) for size, stride, dilation in axes
        )


class Box(NamedTuple):
    """The cells `low <= site < low + extent`, batch index first."""

    low: Axes
    extent: Axes

    @property
    def cells(self) -> int:
        return math.prod(self.extent)

    @property
    def high(self) -> Axes:
        return tuple(low + extent - 1 for low, extent in zip(*self, strict=True))

    @staticmethod
    def between(low: Iterable[int], high: Iterable[int]) -> "Box":
        low = tuple(low)
        return Box(low, tuple(max(last - first + 1, 0) for first, last in zip(low, high, strict=True)))

    def joined(self, other: "Box") -> "Box":
        return Box.between(map(min, self.low, other.low), map(max, self.high, other.high))


class Sorted(NamedTuple):
    coords: Tensor  # [N, 1 + D], ascending
    order: Tensor | None  # [N]: the row that each came from; None if none moved


class Table(NamedTuple):
    """The input row under each kernel offset. Slot s stands for output row `rows[s]`."""

    neighbors: Tensor | None  # [offsets, pitch]: input row or -1; None for one offset that keeps the rows
    rows: Tensor | None  # [slots]; None if slot s is row s
    used: Tensor | None  # Only in a table cut into tiles.
    slots: int
    pitch: int
    offsets: int

    def links(self, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """Each offset's input rows and output rows, in plain torch. Neither repeats a row."""
        if self.neighbors is None:
            yield (torch.arange(self.slots, device=device),) * 2
            return
        for column in self.neighbors:
            slots = (column >= 0).nonzero()[:, 0]
            yield column[slots].long(), slots if self.rows is None else self.rows[slots].long()


class Pairs(NamedTuple):
    """The links of a table as lists, one for each offset."""

    inputs: Tensor | None  # None for one offset that pairs each of `rows` rows with itself
    outputs: Tensor | None
    starts: Tensor | None  # int64 [offsets + 1]
    rows: int  # No list is longer.
    offsets: int
    mirrored: bool = False  # Whether the lists after the centre are left out.

    def reversed(self) -> "Pairs":
        return Pairs(self.outputs, self.inputs, self.starts, self.rows, self.offsets, self.mirrored)

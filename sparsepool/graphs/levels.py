"""A model's lists of sites, in memory that stays where a graph has seen it.

Sites depend on coordinates alone. So each call first finds them all, with one host read. If one list has
outgrown its room, no layer has run yet, and there is nothing to undo.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsepool.kernels import sites as ops
from sparsepool.kernels.internals import zero_all
from sparsepool.kernels.padding import refuse
from sparsepool.kernels.tables import Axes, Box, Geometry, Sorted
from sparsepool.rules.geometry import output_shape
from sparsepool.rules.sites import Sites


class Level:
    """One list of sorted sites. Its padding lies at the origin of sample 0, which any model can index by."""

    def __init__(self, like: Tensor) -> None:
        self._like, self.capacity = like.new_empty((0, like.shape[1])), 0
        # These three are of the sites that it holds now.
        self.rows, self.box = 0, Box.of([])
        self.shape: Axes | None = None

    def allocate(self, capacity: int) -> None:
        self.capacity, self.count = capacity, self._like.new_zeros(1)
        self.coords = self._like.new_zeros((capacity, self._like.shape[1]))
        self.sorted = Sorted(self.coords, None)

    def copied_sites(self, batch_size: int) -> Sites:
        coords = self.coords[: self.rows].clone()
        return Sites(coords, self.shape, batch_size, survey=(Sorted(coords, None), self.box))


class InputLevel(Level):
    """The sites of an argument, whose rows may have any order."""

    def allocate(self, capacity: int) -> None:
        super().allocate(capacity)
        self._positions = torch.arange(capacity, dtype=torch.int32, device=self.coords.device)
        self.sorted = Sorted(torch.zeros_like(self.coords), self._positions.clone())

    def load(self, sites: Sites) -> None:
        (ascending, order), bounds = sites.survey()
        self.shape, self.box, rows = sites.spatial_shape, ops.box_of(bounds), self.rows
        self.coords[:rows], self.sorted.coords[:rows] = sites.coords, ascending
        parts = [self._positions] if order is None else [order, self._positions[rows:]]
        torch.cat(parts, out=self.sorted.order)
        self.count.fill_(rows)


class Step(NamedTuple):
    """The way from one list to the sites that a layer reaches from it."""

    source: Level
    has_edges: bool
    geometry: Geometry
    output_padding: Axes | None  # None unless the layer is transposed.

    def take(self, levels: list[Level]) -> None:
        """There is a level for each pass of the search. The last gets the sites."""
        source, transposed, shape = self.source, self.output_padding is not None, None
        if self.has_edges and source.shape is not None:
            shape = output_shape(source.shape, self.geometry, self.output_padding)
        for (part, limits, per_site), level in zip(
            ops.passes(self.geometry, transposed, shape or ()), levels, strict=True
        ):
            level.shape, level.box = shape, ops.output_box(source.box, part, transposed, limits)
            if level.box.cells and source.box.cells:
                ops.check_reach(source.capacity, per_site, level.box)
                ops.reach_into(
                    level.coords,
                    level.count,
                    source.coords,
                    source.count,
                    part,
                    transposed,
                    level.box,
                    per_site,
                )
            source = level


class Levels:
    def __init__(self, inputs: Sequence[Sites], sizes_in_use: Iterable[int]) -> None:
        self.inputs = [InputLevel(sites.coords) for sites in inputs]
        self.all: list[Level] = [*self.inputs]
        self.by_capacity: dict[int, Level] = {}
        self.sizes_in_use = set(sizes_in_use)
        self.is_complete = False
        self._steps: dict[Step, list[Level]] = {}

    def start_filling(self, inputs: Sequence[Sites]) -> Tensor | None:
        """Queue the search for every level's sites. Gives their counts, or None if an input does not fit."""
        for level, sites in zip(self.inputs, inputs, strict=True):
            level.rows = sites.coords.shape[0]
        if any(level.rows > level.capacity for level in self.inputs):
            return None
        zero_all([part for level in self.all for part in (level.coords, level.count)])
        for level, sites in zip(self.inputs, inputs, strict=True):
            level.load(sites)
        for step, levels in self._steps.items():
            step.take(levels)
        return _counts_of(self.all)

    def fit(self, counts: list[int]) -> bool:
        """Take note of the counts, once they have been read."""
        _note_counts(self.all, counts)
        return all(level.rows <= level.capacity for level in self.all)

    def fill(self, inputs: Sequence[Sites]) -> bool:
        """Returns whether the sites fit."""
        return (counts := self.start_filling(inputs)) is not None and self.fit(counts.tolist())

    def are_small(self) -> bool:
        """Models and torch's norms branch on having no row, or one."""
        return any(level.rows < 2 for level in self.all)

    def enlarge(self, inputs: Sequence[Sites], room_for: Callable[[int], int]) -> None:
        """Fill the levels, with a capacity of at least `room_for(rows)` in each."""
        self._room_for = room_for
        self._make_room(self.all)
        self.fill(inputs)
        while self._make_room(self.all):  # A level that overflowed has kept sites from the next.
            self.fill(inputs)

    def complete(self) -> None:
        """No step comes after this, and every level needs new memory."""
        self.is_complete = True
        for level in self.all:
            level.capacity = 0

    def reached_by(self, step: Step) -> Level:
        if step not in self._steps:
            if self.is_complete:
                refuse("its layers change with the number of rows", "Decide that outside the graphed module")
            passes = ops.passes(step.geometry, step.output_padding is not None, ())
            levels = self._steps[step] = [Level(step.source.coords) for _ in passes]
            self.all += levels
            while self._make_room(levels):
                step.take(levels)
                _note_counts(levels, _counts_of(levels).tolist())
        return self._steps[step][-1]

    def _make_room(self, levels: list[Level]) -> bool:
        """Returns whether any lacked it. A capacity is odd, as few sizes in a model are, and used once."""
        small = [level for level in levels if level.capacity < self._room_for(level.rows)]
        for level in small:
            capacity = self._room_for(level.rows) | 1
            while capacity in self.sizes_in_use:
                capacity += 2
            self.sizes_in_use.add(capacity)
            level.allocate(capacity)
        self.by_capacity = {level.capacity: level for level in self.all}
        return bool(small)


def _counts_of(levels: list[Level]) -> Tensor:
    return torch.cat([level.count for level in levels])


def _note_counts(levels: list[Level], counts: list[int]) -> None:
    for level, rows in zip(levels, counts, strict=True):
        level.rows = rows

"""Searching sorted sites for the tables of a layer, and reading those tables."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, int32

from sparsepool.kernels import cells
from sparsepool.kernels.backends import Kernels, kernels_serving
from sparsepool.kernels.indexing import positions, unsorted
from sparsepool.kernels.internals import empty_on
from sparsepool.kernels.operators import operator
from sparsepool.kernels.padding import count_of
from sparsepool.kernels.sites import geometry_fields, repeated_rows
from sparsepool.kernels.tables import (
    NO_GROUPS,
    TILE_SLOTS,
    Axes,
    Geometry,
    Groups,
    Links,
    Pairs,
    Sorted,
    Table,
    pitch_of,
)
from sparsepool.kernels.tracing import transforming

# Tiles draw their rows from a chunk of 2^19 neighbouring sites. Smaller chunks give tiles with more offsets,
# and in larger ones the blocks that run together would share fewer rows in the cache.
_CHUNK_BITS = 19
# On the way up a tile has few offsets in any case. What matters is to find the coarse rows in the cache.
_UPWARD_CHUNK_BITS = 17
_KEY_OFFSETS = 27


class Search(NamedTuple):
    """A table to build. The last three fields are as in Links."""

    outputs: Sorted
    inputs: Sorted
    geometry: Geometry
    transposed: bool
    submanifold: bool
    repeats: bool


class Found(NamedTuple):
    """The fields of a Table, and then of its Pairs."""

    neighbors: Tensor | None
    rows: Tensor | None
    used: Tensor | None
    fine: Tensor | None
    coarse: Tensor | None
    starts: Tensor | None

    @property
    def table(self) -> Table:
        return Table(*self[:3])

    @property
    def pairs(self) -> Pairs:
        return Pairs(*self[3:])


_most_reached = functools.lru_cache(maxsize=1024)(Geometry.most_reached)


def _room(search: Search, form: str, with_pairs: bool, empty: Callable[..., Tensor]) -> Found:
    """Pair lists get room for the most that there can be, since counting them would be a host read."""
    coords, offsets = search.outputs.coords, search.geometry.offsets
    pitch = pitch_of(slots := coords.shape[0])
    neighbors = rows = used = None
    if form:
        neighbors = empty((offsets, pitch), (pitch, 1), int32)
    if form == "tiles":
        tiles = pitch // TILE_SLOTS
        rows, used = empty((slots,), (1,), int32), empty((-(-offsets // 32), tiles), (tiles, 1), int32)
    if not with_pairs:
        return Found(neighbors, rows, used, None, None, None)
    mirrored = coords.is_cuda and search.submanifold and not search.repeats
    lists = offsets // 2 + 1 if mirrored else offsets
    capacity = search.inputs.coords.shape[0] * min(lists, _most_reached(search.geometry, False))
    fine, coarse = empty((capacity,), (1,), int32), empty((capacity,), (1,), int32)
    return Found(neighbors, rows, used, fine, coarse, empty((lists + 1,), (1,), torch.int64))


def _fake_table(search: Search, form: str, with_pairs: bool, *_: object) -> Found:
    new = search.outputs.coords.new_empty
    return _room(search, form, with_pairs, lambda shape, _, dtype: new(shape, dtype=dtype))


def _rows_of(sites: Sorted) -> Tensor:
    return positions(sites.coords).int() if sites.order is None else sites.order


def _neighbors_in_torch(search: Search) -> Tensor:
    choices = cells.met(search.outputs.coords, search.geometry, search.transposed)
    return cells.rows_at(search.inputs, choices).int()


def _fill_in_torch(search: Search, found: Found) -> None:
    neighbors, rows = _neighbors_in_torch(search), _rows_of(search.outputs)
    if found.neighbors is not None:
        found.neighbors.fill_(-1)[:, : len(rows)] = neighbors
    if found.rows is not None and found.used is not None:
        found.rows.copy_(rows)
        found.used.fill_(-1)
    if found.fine is not None and found.coarse is not None and found.starts is not None:
        exists = neighbors[: len(found.starts) - 1] >= 0
        offset, slot = exists.nonzero().unbind(1)
        found.fine[: len(slot)], found.coarse[: len(slot)] = neighbors[offset, slot], rows[slot]
        found.starts.zero_()[1:] = exists.sum(1).cumsum(0)


@functools.cache
def _key_offsets(size: Axes, submanifold: bool) -> Axes:
    """The offsets that say most about a site's other neighbours, the rarest of them first.

    The nearer an offset is to the centre, the likelier it is active. In LiDAR the last axis is the sparsest.
    """
    steps = itertools.product(*([abs(2 * j - (k - 1)) for j in range(k)] for k in size))
    distance = [10 * sum(step**2 for step in cell) + cell[-1] for cell in steps]
    # Every site is its own neighbour, which tells nothing.
    skip_centre = submanifold and len(distance) % 2 == 1 and len(distance) > 1
    nearest = sorted(range(len(distance)), key=distance.__getitem__)[int(skip_centre) : _KEY_OFFSETS]
    return tuple(sorted(nearest, key=lambda offset: (-distance[offset], offset)))


def _fill(kernels: Kernels, search: Search, found: Found) -> None:
    outputs, inputs, geometry, transposed, submanifold, _ = search
    slots, rows, tiling, pairs = outputs.coords.shape[0], inputs.coords.shape[0], None, None
    if found.used is not None:
        key = _key_offsets(geometry.size, submanifold)
        tiling = {"rows": found.rows, "used": found.used, "key_offsets": key, "key_bits": len(key)}
        tiling["chunk_bits"] = _UPWARD_CHUNK_BITS if transposed else _CHUNK_BITS
    if found.fine is not None and found.starts is not None:
        lists = {"inputs": found.fine, "outputs": found.coarse, "starts": found.starts}
        pairs = {**lists, "capacity": found.fine.shape[0], "offsets": found.starts.shape[0] - 1}
    kernels.build_table(
        search={
            "outputs": outputs.coords,
            "output_rows": outputs.order,
            "inputs": inputs.coords,
            "order": inputs.order,
            "slots": slots,
            "pitch": pitch_of(slots),
            "input_rows": rows,
            "output_count": count_of(slots),
            "input_count": count_of(rows),
            "geometry": geometry_fields(geometry, transposed),
        },
        neighbors=found.neighbors,
        tiling=tiling,
        pairs=pairs,
    )


def _mend_repeats(search: Search, found: Found, sums: Groups) -> None:
    """A submanifold layer takes each row itself at the centre, and elsewhere a site's first row.

    So a first row's gradient comes from all rows of each neighbouring site, and a later row's from itself.
    """
    order, centre = _rows_of(search.outputs), search.geometry.offsets // 2
    if found.neighbors is not None:
        rows = order if found.rows is None else found.rows
        neighbors = found.neighbors[:, : len(rows)]
        if sums.order is not None:
            is_first = unsorted(cells.starts_a_run(search.outputs.coords), order)
            neighbors.masked_fill_(~is_first[rows], -1)
        neighbors[centre] = rows
    if found.fine is not None and found.starts is not None:
        found.fine[found.starts[centre] + positions(order)] = order


def _standard_table(search: Search, *_: object) -> Found:
    """Unpadded, and never in tiles: only twins read it."""
    neighbors = _neighbors_in_torch(search)
    if search.repeats:
        is_centre = positions(neighbors)[:, None] == search.geometry.offsets // 2
        neighbors = torch.where(is_centre, _rows_of(search.outputs), neighbors)
    return Found(neighbors, None, None, None, None, None)


@operator(fake=_fake_table, standard=_standard_table)
def build_table(
    search: Search, form: str, with_pairs: bool = False, sums: Groups = NO_GROUPS, after: Tensor | None = None
) -> Found:
    """A table of the `form` "plain" or "tiles", or none for "", and from the same search its pairs.

    Given the `sums` of repeated sites, it is the reverse table. That reads each sum as a row after the last.
    In a traced program, it comes `after` that tensor.
    """
    coords, count = search.outputs.coords, search.inputs.coords.shape[0]
    kernels = None if transforming() or (form == "tiles" and not coords.is_cuda) else kernels_serving(coords)
    found = _room(
        search, form, with_pairs, kernels.empty if kernels else functools.partial(empty_on, coords.device)
    )
    if not (count and coords.shape[0]):
        for part, nothing in zip(found, (-1, _rows_of(search.outputs), 0, 0, 0, 0), strict=True):
            if part is not None:
                part[...] = nothing  # type: ignore[assignment]
        return found
    if sums.owners is not None:
        order = _rows_of(search.inputs)
        sum_of = sums.owners[order]
        search = search._replace(inputs=Sorted(search.inputs.coords, order.where(sum_of < 0, sum_of + count)))
    if kernels:
        _fill(kernels, search, found)
    else:
        _fill_in_torch(search, found)
    if search.repeats:
        _mend_repeats(search, found, sums)
    return found


def search_of(links: Links, backward: bool) -> Search:
    """What gives `links.table`, or with `backward` what gives `links.reverse`."""
    ends = (links.inputs, links.outputs) if backward else (links.outputs, links.inputs)
    transposed = links.transposed != backward and not (links.submanifold and not links.repeats)
    return Search(*ends, links.geometry, transposed, links.submanifold, links.repeats)


class Reading(NamedTuple):
    """A table as one operator reads it."""

    neighbors: Tensor | None  # None for one offset that keeps the rows.
    rows: Tensor | None  # [slots]: the output row of each; None if slot s is row s
    used: Tensor | None
    slots: int
    pitch: int
    offsets: int
    flip: bool  # Whether offset k of the table is the kernel's last but k.
    sums: Groups  # Of the input rows, to be read as further rows.

    def by_row(self, device: torch.device) -> Tensor:
        """int64 `[offsets, output rows]`, in the kernel's order of offsets."""
        if self.neighbors is None:
            return torch.arange(self.slots, device=device)[None]
        neighbors = self.neighbors.narrow(1, 0, self.slots).long()
        if self.used is not None:
            offset, slot = positions(neighbors)[:, None], positions(neighbors.T)
            is_used = self.used[offset // 32, slot // TILE_SLOTS] >> offset % 32 & 1
            neighbors = neighbors.where(is_used.bool(), -1)
        if self.rows is not None:
            neighbors = neighbors.index_select(1, unsorted(positions(self.rows), self.rows))
        return neighbors.flip(0) if self.flip else neighbors

    def pairs(self, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """Each offset's input rows and output rows. No output row comes twice."""
        for inputs in self.by_row(device):
            outputs = (inputs >= 0).nonzero()[:, 0]
            yield inputs[outputs], outputs


def reading_of(links: Links, backward: bool = False, plain: bool = False) -> Reading:
    """The table from the inputs to the outputs, or the other way. With `plain`, never in tiles."""
    inputs, outputs, table, reverse, _, sums, geometry, transposed, submanifold, repeats = links
    onto, offsets, symmetric = inputs if backward else outputs, geometry.offsets, submanifold and not repeats
    slots = onto.coords.shape[0]
    if submanifold and offsets == 1:
        return Reading(None, None, None, slots, slots, 1, False, NO_GROUPS)
    if not (backward and repeats):
        sums = NO_GROUPS
    elif sums.order is None:
        sums = repeated_rows.run(inputs)
    neighbors, rows, used = reverse if backward and not symmetric else table
    if neighbors is None or (plain and used is not None):
        neighbors, rows, used = build_table.run(search_of(links, backward), "plain", False, sums)[:3]
    assert neighbors is not None
    rows, flip = onto.order if used is None else rows, symmetric and transposed != backward
    return Reading(neighbors, rows, used, slots, neighbors.shape[1], offsets, flip, sums)


def pair_fields(links: Links) -> dict:
    """The Pairs of csrc/interface/rules.h. Both lists of sites must have rows."""
    rows = min(links.inputs.coords.shape[0], links.outputs.coords.shape[0])
    offsets = links.geometry.offsets
    if links.submanifold and offsets == 1:
        return {"rows": rows, "offsets": 1}
    fine, coarse, starts = links.pairs
    if starts is None:  # Pairs are listed from the coarse sites, whichever way the layer runs.
        fine, coarse, starts = build_table.run(search_of(links, links.transposed), "", True, NO_GROUPS).pairs
    return {
        "inputs": coarse if links.transposed else fine,
        "outputs": fine if links.transposed else coarse,
        "starts": starts,
        "rows": rows,
        "offsets": offsets,
        "mirrored": starts.shape[0] <= offsets,  # type: ignore[union-attr]
    }

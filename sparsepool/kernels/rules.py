"""The compiled rulebook builder, for the CPU and CUDA. Its twin is rules_numpy."""

import functools
import itertools

from torch import Tensor, int32, int64

from sparsepool.kernels.backends import Kernels, kernels_on
from sparsepool.kernels.streams import aside
from sparsepool.kernels.tables import Axes, Box, Geometry, Pairs, Sorted, Table

_TILE_SLOTS = 64
_TABLE_PADDING = 256
# Tiles draw their rows from a chunk of 2^19 neighbouring sites. Smaller chunks give tiles with more offsets,
# and in larger ones the blocks that run together would share fewer rows in the cache.
_CHUNK_BITS = 19
# On the way up a tile has few offsets in any case. What matters is to find the coarse rows in the cache.
_UPWARD_CHUNK_BITS = 17
_KEY_OFFSETS = 27


def _ints(kernels: Kernels, rows: int, columns: int) -> Tensor:
    return kernels.empty((rows, columns), (columns, 1), int32)


def _list(kernels: Kernels, length: int) -> Tensor:
    return kernels.empty((length,), (1,), int32)


def sort_sites(coords: Tensor) -> tuple[Sorted, Tensor]:
    """Sort stably, and report each column's least value, each one's greatest and the number of repeats."""
    kernels, (rows, width) = kernels_on(coords), coords.shape
    result, report = Sorted(_ints(kernels, rows, width), _list(kernels, rows)), _list(kernels, 2 * width + 1)
    kernels.sort_sites(coords, rows, width - 1, *result, report)
    return result, report


def reach(coords: Tensor, geometry: Geometry, transposed: bool, box: Box, settled: bool) -> Tensor:
    """The sites in `box` that `coords` reach, sorted. Counting them is a host read.

    If `coords` are `settled`, so that nothing still writes them, the read does not wait for earlier layers.
    """
    rows, width = coords.shape
    per_site = geometry.most_reached(transposed)
    if rows * per_site >= 2**31:
        raise ValueError(
            f"these sites and this kernel give {rows * per_site} cells to sort; the limit is 2^31."
        )

    def find() -> Tensor:
        kernels = kernels_on(coords)
        room, count = _ints(kernels, min(rows * per_site, box.cells), width), _list(kernels, 1)
        kernels.reach_sites(coords, rows, (width - 1, *geometry, transposed), box, per_site, room, count)
        return room[: int(count)]

    reached = aside(find, coords.get_device()) if settled and coords.is_cuda else find()
    return reached if per_site == 1 else reached.clone()


def _search(outputs: Sorted, inputs: Sorted, geometry: Geometry, transposed: bool) -> tuple[tuple, int, int]:
    """The fields of a Search, its slots and its pitch."""
    slots, width = outputs.coords.shape
    pitch = -(-slots // _TABLE_PADDING) * _TABLE_PADDING
    return (
        (*outputs, *inputs, slots, pitch, inputs.coords.shape[0], (width - 1, *geometry, transposed)),
        slots,
        pitch,
    )


def table(outputs: Sorted, inputs: Sorted, geometry: Geometry, transposed: bool) -> Table:
    """A table whose slots are the output sites in sorted order."""
    search, slots, pitch = _search(outputs, inputs, geometry, transposed)
    kernels, offsets = kernels_on(outputs.coords), geometry.offsets
    neighbors = _ints(kernels, offsets, pitch)
    kernels.find_neighbors(neighbors, search)
    return Table(neighbors, outputs.order, None, slots, pitch, offsets)


@functools.cache
def _key_offsets(size: Axes, skip_centre: bool) -> Axes:
    """The offsets that say most about a site's other neighbours, the rarest of them first.

    The nearer an offset is to the centre, the likelier it is active. In LiDAR the last axis is the sparsest.
    """
    cells = itertools.product(*([abs(2 * j - (k - 1)) for j in range(k)] for k in size))
    distance = [10 * sum(step**2 for step in cell) + cell[-1] for cell in cells]
    nearest = sorted(range(len(distance)), key=distance.__getitem__)[int(skip_centre) : _KEY_OFFSETS]
    return tuple(sorted(nearest, key=lambda offset: (-distance[offset], offset)))


def tiles(outputs: Sorted, inputs: Sorted, geometry: Geometry, transposed: bool) -> Table:
    """CUDA only. Rows with like neighbours share a tile, which can then skip the other offsets."""
    search, slots, pitch = _search(outputs, inputs, geometry, transposed)
    kernels, offsets = kernels_on(outputs.coords), geometry.offsets
    parts = (
        _ints(kernels, offsets, pitch),
        _list(kernels, slots),
        _ints(kernels, -(-offsets // 32), pitch // _TILE_SLOTS),
    )
    if slots:
        # Every site is its own neighbour, which tells nothing.
        key = _key_offsets(geometry.size, outputs is inputs and offsets % 2 == 1 and offsets > 1)
        chunk_bits = _UPWARD_CHUNK_BITS if transposed else _CHUNK_BITS
        kernels.cut_into_tiles(*parts, search, key, len(key), chunk_bits)
    return Table(*parts, slots, pitch, offsets)


def pairs(coarse: Sorted, fine: Sorted, geometry: Geometry, symmetric: bool) -> Pairs:
    """Lists of (fine row, coarse row), in room for the most there can be: counting would be a read."""
    search, slots, _ = _search(coarse, fine, geometry, False)
    kernels, coords, mirrored = kernels_on(fine.coords), fine.coords, symmetric and fine.coords.is_cuda
    offsets = geometry.offsets // 2 + 1 if mirrored else geometry.offsets
    rows = min(slots, coords.shape[0])
    capacity = min(rows * offsets, coords.shape[0] * geometry.most_reached(False))
    lists = _list(kernels, capacity), _list(kernels, capacity), kernels.empty((offsets + 1,), (1,), int64)
    kernels.list_pairs(*lists, capacity, offsets, search)
    return Pairs(*lists, rows, geometry.offsets, mirrored)

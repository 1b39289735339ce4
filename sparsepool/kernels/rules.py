"""The compiled rulebook builder, for the CPU and CUDA. Its twin is rules_numpy."""

import functools
import itertools

import torch
from torch import Tensor

from sparsepool.kernels.backends import run
from sparsepool.kernels.tables import Axes, Box, Geometry, Pairs, Sorted, Table

_TILE_SLOTS = 64
_TABLE_PADDING = 256
# Tiles draw their rows from a chunk of 2^17 neighbouring sites. Larger chunks give tiles with fewer offsets,
# but their features no longer stay in the GPU's cache from one tile to the next.
_CHUNK_BITS = 17
_KEY_OFFSETS = 27


def _workspace(anchor: Tensor, items: int) -> Tensor:
    if items >= 2**31:
        raise ValueError(f"these sites and this kernel give {items} candidates to sort; the limit is 2^31.")
    return anchor.new_empty(run("rules_workspace", anchor, items), dtype=torch.uint8)


def sort_sites(coords: Tensor, key_bits: int) -> tuple[Sorted, Tensor]:
    """Sort stably, and report each column's least value, each one's greatest and the number of repeats."""
    rows, width = coords.shape
    result = Sorted(torch.empty_like(coords), coords.new_empty(rows))
    report = coords.new_empty(2 * width + 1)
    run("sort_sites", coords, rows, width - 1, key_bits, *result, report, _workspace(coords, rows))
    return result, report


def reach(coords: Tensor, geometry: Geometry, transposed: bool, box: Box) -> Tensor:
    """The sites in `box` that `coords` reach, sorted. Counting them is a host read."""
    rows, width = coords.shape
    per_site = geometry.most_reached(transposed)
    workspace = _workspace(coords, rows * per_site)
    cells = coords.new_empty(rows * per_site + 1, dtype=torch.int64)
    run("reach_cells", coords, rows, (width - 1, *geometry, transposed), box, per_site, cells, workspace)
    count = int(cells[0])
    reached = coords.new_empty((count, width))
    run("cells_to_sites", cells, count, width - 1, box, reached)
    return reached


def _search(outputs: Sorted, inputs: Sorted, geometry: Geometry, transposed: bool) -> tuple[Table, Tensor]:
    coords = outputs.coords
    slots, width = coords.shape
    offsets = geometry.offsets
    pitch = -(-slots // _TABLE_PADDING) * _TABLE_PADDING
    neighbors = coords.new_empty((offsets, pitch))
    masks = coords.new_empty((-(-offsets // 32), pitch))
    window = (width - 1, *geometry, transposed)
    run("find_neighbors", coords, slots, *inputs, inputs.coords.shape[0], window, neighbors, masks, pitch)
    return Table(neighbors, outputs.order, None, slots, pitch, offsets), masks


def table(outputs: Sorted, inputs: Sorted, geometry: Geometry, transposed: bool) -> Table:
    """A table whose slots are the output sites in sorted order."""
    return _search(outputs, inputs, geometry, transposed)[0]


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
    plain, masks = _search(outputs, inputs, geometry, transposed)
    _, _, _, slots, pitch, offsets = plain
    parts = (
        masks.new_empty((offsets, pitch)),
        masks.new_empty(slots),
        masks.new_empty((masks.shape[0], pitch // _TILE_SLOTS)),
    )
    if slots:
        # Every site is its own neighbour, which tells nothing.
        key = _key_offsets(geometry.size, skip_centre=outputs is inputs and offsets % 2 == 1 and offsets > 1)
        run("cut_into_tiles", masks, plain, key, len(key), _CHUNK_BITS, *parts, _workspace(masks, slots))
    return Table(*parts, slots, pitch, offsets)


def pairs(coarse: Sorted, fine: Sorted, geometry: Geometry) -> Pairs:
    """Lists of (fine row, coarse row), in room for the most there can be: counting would be a read."""
    plain, masks = _search(coarse, fine, geometry, False)
    fine_rows = fine.coords.shape[0]
    rows = min(plain.slots, fine_rows)
    capacity = min(rows * plain.offsets, fine_rows * geometry.most_reached(False))
    inputs, outputs = masks.new_empty(capacity), masks.new_empty(capacity)
    starts = masks.new_empty(plain.offsets + 1, dtype=torch.int64)
    workspace = _workspace(masks, plain.offsets * plain.pitch // _TABLE_PADDING)
    run("list_pairs", masks, plain, inputs, outputs, capacity, starts, workspace)
    return Pairs(inputs, outputs, starts, rows, plain.offsets)

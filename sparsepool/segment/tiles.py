"""Cutting a large scan into upright tiles."""

from collections.abc import Iterator

import numpy as np

_MARGIN = 64  # voxels of context around a tile


def tiles(points: np.ndarray, limit: int, voxel_size: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each tile's rows, and which of those are its core. A row is in exactly one core."""
    if not len(points):
        return
    places = np.empty((2, len(points)), np.float32)  # Short rows of x and of y are quick to compare.
    for axis in range(2):
        np.subtract(points[:, axis], points[:, axis].min(), out=places[axis])
    # A core is the box from `low` up to, but without, `high`.
    pending = [(np.arange(len(points)), places, np.zeros(2, np.float32), np.full(2, np.inf, np.float32))]
    while pending:
        rows, places, low, high = pending.pop()
        low = np.maximum(low, places.min(1, initial=np.inf))
        high = np.minimum(high, np.nextafter(places.max(1, initial=0), np.float32(np.inf)))
        if (high <= low).any():
            continue
        axis = int((high - low).argmax())
        middle = (low[axis] + high[axis]) / 2
        # No cut can make one column of voxels smaller.
        if len(rows) <= limit or high[axis] - low[axis] <= voxel_size or not low[axis] < middle < high[axis]:
            core = _inside(places, low, high)
            parts = (slice(start, start + limit) for start in range(0, len(rows), limit))
            yield from ((rows[part], core[part]) for part in parts if core[part].any())
            continue
        cut = np.arange(2) == axis
        for start, end in ((low, np.where(cut, middle, high)), (np.where(cut, middle, low), high)):
            # In a dense scan the margin shrinks with the tile, or it alone would be over the limit.
            margin = np.float32(min(_MARGIN * voxel_size, (end - start).max() / 2))
            near = np.flatnonzero(_inside(places, start - margin, end + margin))
            pending.append((rows[near], places.take(near, axis=1), start, end))


def _inside(places: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    x, y = places
    return (low[0] <= x) & (x < high[0]) & (low[1] <= y) & (y < high[1])

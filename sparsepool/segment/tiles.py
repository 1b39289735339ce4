"""Cutting a large scan into upright tiles."""

from collections.abc import Iterator

import numpy as np

from .scans import bounds

_MARGIN = 64  # voxels of context around a tile


def tiles(points: np.ndarray, limit: int, voxel_size: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each tile's rows, and which of those are its core. A row is in exactly one core."""
    pending = [(np.arange(len(points)), np.ones(len(points), bool))]
    while pending:
        rows, core = pending.pop()
        if len(rows) <= limit:
            yield rows, core
            continue
        places = points[rows, :2]
        low, high = bounds(places[core])
        axis = int((high - low).argmax())
        lower = places[:, axis] < (low[axis] + high[axis]) / 2
        if high[axis] - low[axis] <= voxel_size:  # One column of voxels, which no cut can make smaller.
            yield from ((rows[i : i + limit], core[i : i + limit]) for i in range(0, len(rows), limit))
            continue
        for half in (core & lower, core & ~lower):
            low, high = bounds(places[half])
            # In a dense scan the margin shrinks with the tile, or it alone would be over the limit.
            margin = min(_MARGIN * voxel_size, (high - low).max() / 2)
            near = np.ones(len(rows), bool)
            for values, start, end in zip(places.T, low - margin, high + margin, strict=True):
                near &= (start <= values) & (values <= end)
            pending.append((rows[near], half[near]))

"""A class for every point of a scan, however large."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from .scans import Batch, Scan, bounds
from .segmenter import Segmenter, turns

TILE_POINTS = 500_000
_MARGIN = 64  # voxels of context around a tile


class Inference(NamedTuple):
    dtype: torch.dtype
    votes: int = 1
    tile_points: int = TILE_POINTS


@torch.inference_mode()
def label(model: Segmenter, scan: Scan, inference: Inference) -> np.ndarray:
    """Each point's place among the model's classes."""
    model.eval()
    device, size = next(model.parameters()).device, model.description.voxel_size
    places = np.empty(len(scan.points), np.int32)
    for rows, core in tiles(scan.points, inference.tile_points, size):
        batch = model.normalize(Batch.of([scan.take(rows)], model.description.inputs).to(device))
        total = torch.zeros((), device=device)
        for share in np.arange(inference.votes) / inference.votes:
            # The shift makes the votes differ in their voxels' levels too.
            turned = batch.transformed(turns(np.array([2 * np.pi * share])), np.full(3, share * size))
            total = total + model(turned, inference.dtype).softmax(1)
        places[rows[core]] = total.argmax(1).cpu().numpy()[core]
    return places


def tiles(points: np.ndarray, limit: int, voxel_size: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Upright, overlapping tiles: each one's rows, and which of those are its core. A row is in one core."""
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

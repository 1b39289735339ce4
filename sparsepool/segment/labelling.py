"""A class for every point of a scan, however large."""

from typing import NamedTuple

import numpy as np
import torch

from .scans import Batch, Scan
from .segmenter import Segmenter, turns
from .tiles import tiles

TILE_POINTS = 500_000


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

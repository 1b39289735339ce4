"""Batches of voxelised scans, each turned at random, with their rows shuffled.

`room-12` is twelve synthetic rooms at 2 cm. `sweep-4` is four real LiDAR sweeps at 5 cm: KITTI's `*.bin`
files in `$SPARSEPOOL_DATA/street`.
"""

import functools
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsepool.data import synthetic_room
from sparsepool.data.rotation import turn


class Batch(NamedTuple):
    coords: Tensor  # int32 [N, 4]
    spatial_shape: list[int]
    batch_size: int


@functools.cache
def _scan(kind: str, index: int) -> np.ndarray:
    """Points in voxel units."""
    if kind == "room":
        return synthetic_room(index % 12).points / 0.02
    files = sorted(Path(os.environ.get("SPARSEPOOL_DATA", "."), "street").glob("*.bin"))
    if not files:
        raise SystemExit("The sweep workloads need KITTI sweeps in $SPARSEPOOL_DATA/street/*.bin.")
    return np.fromfile(files[index % len(files)], np.float32).reshape(-1, 4)[:, :3] / 0.05


def batch(name: str, seed: int = 0) -> Batch:
    kind, size = name.split("-")
    rng = np.random.default_rng(seed)
    samples = []
    for index in range(int(size)):
        angle = rng.uniform(0, 2 * np.pi)
        cells = np.floor(_scan(kind, index % 12) @ turn(-angle)).astype(np.int64)
        cells -= cells.min(0)
        grid = cells.max(0) + 1
        distinct = rng.permutation(np.unique(np.ravel_multi_index(cells.T, grid)))
        samples.append(np.stack([np.full_like(distinct, index), *np.unravel_index(distinct, grid)], axis=1))
    coords = torch.from_numpy(np.concatenate(samples)).int()
    # With this margin spconv's bounded grid loses no site on the way down.
    return Batch(coords, (coords[:, 1:].amax(0) + 96).tolist(), int(size))

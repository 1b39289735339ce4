"""Each step's batch. It follows from the seed and the step alone, so a resumed run sees the same ones."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from .processes import Process
from .recipe import Recipe
from .scans import Batch, Scan
from .segmenter import Description
from .survey import Summary

_ORDER, _CROP = 0, 1  # separate streams of random numbers


class Batches(Dataset):
    """Item `step` is this process's share of that step's points, and each point's class or -1."""

    def __init__(
        self, summaries: Sequence[Summary], recipe: Recipe, description: Description, process: Process
    ) -> None:
        # In one pass, each piece of a scan is drawn as often as a crop fits into it.
        self.draws = [
            (summary, piece)
            for summary in summaries
            for piece in summary.pieces
            for _ in range(max(1, round((piece.stop - piece.start) / recipe.crop)))
        ]
        self.recipe, self.description, self.process = recipe, description, process

    def __getitem__(self, step: int) -> tuple[Batch, Tensor]:
        size = self.recipe.batch_size
        scans = [self._draw(index) for index in self.process.share(range(step * size, (step + 1) * size))]
        target = self.description.classes.index(np.concatenate([scan.labels for scan in scans]))
        return Batch.of(scans, self.description.inputs), torch.from_numpy(target.astype(np.int32))

    def _draw(self, index: int) -> Scan:
        epoch, place = divmod(index, len(self.draws))
        order = np.random.default_rng([self.recipe.seed, _ORDER, epoch]).permutation(len(self.draws))
        rng = np.random.default_rng([self.recipe.seed, _CROP, index])
        summary, piece = self.draws[order[place]]
        scan = crop(summary.scan().map(lambda values: values[piece]), self.recipe.crop, rng)
        if self.recipe.augment != "none" and rng.random() < 0.2 and len(scan.points) > 100:
            scan = scan.take(np.flatnonzero(rng.random(len(scan.points)) < 0.8))
        return scan


def crop(scan: Scan, limit: int, rng: np.random.Generator) -> Scan:
    """At most `limit` points, in an upright column around a random one."""
    if len(scan.points) <= limit:
        return scan
    centre = scan.points[rng.integers(len(scan.points))]
    distances = np.square(scan.points[:, 0] - centre[0]) + np.square(scan.points[:, 1] - centre[1])
    radius = np.partition(distances, limit - 1)[limit - 1]
    part = scan.take(np.flatnonzero(distances <= radius)[:limit])
    return part._replace(points=part.points - centre * np.array([1, 1, 0], np.float32))

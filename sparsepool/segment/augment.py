"""Random changes to a batch. They run on the training device, which leaves the workers only the reading."""

import numpy as np
import torch

from .recipe import Recipe
from .scans import Batch
from .segmenter import GROUND_CELLS, turns

_WAVES = ((16, 2.2), (65, 9.0))  # of the elastic distortion: length and displacement, in voxels
_WAVE_COUNT = 8
_APPEARANCE = ("colors", "intensity")


def augment(batch: Batch, scans: int, recipe: Recipe, voxel_size: float, rng: np.random.Generator) -> Batch:
    if recipe.augment == "none":
        return batch
    elastic = recipe.augment == "elastic"
    noise = torch.Generator(batch.points.device).manual_seed(int(rng.integers(2**63)))

    def jitter(values: torch.Tensor, deviation: float) -> torch.Tensor:
        return torch.empty_like(values).normal_(0, deviation, generator=noise).add_(values)

    # Upright scans keep their heights, by which surveys define their classes.
    stretch = np.ones((scans, 1, 3))
    stretch[..., : 3 if elastic else 2] = rng.uniform(0.9, 1.1, (scans, 1, 1))
    stretch[..., 0] *= rng.choice([-1, 1], (scans, 1))
    matrices = turns(rng.uniform(0, 2 * np.pi, scans)) * stretch
    if elastic:
        for axes in ([2, 0, 1], [1, 2, 0]):  # a turn about z becomes a tilt about x, then y
            matrices = matrices @ turns(rng.uniform(-1, 1, scans) * np.pi / 64)[:, axes][:, :, axes]
    points, inputs, sample = batch.transformed(matrices, rng.uniform(0, max(GROUND_CELLS), 3) * voxel_size)
    if elastic:
        points = jitter(_distort(points, voxel_size, rng), voxel_size / 4)

    for name in filter(inputs.__contains__, _APPEARANCE):
        gain = rng.uniform(0.85, 1.15, (scans, 1))
        cast = rng.uniform(-0.1, 0.1, (scans, inputs[name].shape[1]))
        own = points.new_tensor(np.hstack([gain, cast])).index_select(0, sample)
        inputs[name] = jitter(inputs[name] * own[:, :1] + own[:, 1:], 0.1)
    return Batch(points, inputs, sample)


def _distort(points: torch.Tensor, voxel_size: float, rng: np.random.Generator) -> torch.Tensor:
    """Add a smooth random displacement, made of waves."""
    lengths, heights = np.repeat(_WAVES, _WAVE_COUNT, axis=0).T * voxel_size
    frequencies = points.new_tensor(rng.normal(size=(3, len(lengths))) / lengths)
    phases = points.new_tensor(rng.uniform(0, 2 * np.pi, len(lengths)))
    moves = points.new_tensor(
        rng.normal(size=(len(lengths), 3)) * heights[:, None] * np.sqrt(2 / _WAVE_COUNT)
    )
    return points + torch.addmm(phases, points, frequencies).sin_() @ moves

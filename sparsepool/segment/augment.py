"""Random changes to a batch. They run on the training device, which leaves the workers only the reading."""

import numpy as np
import torch
from torch import Tensor

from sparsepool.data.rotation import turn

from .recipe import Recipe
from .segmenter import PERIOD, Batch

_WAVES = ((16, 2.2), (65, 9.0))  # of the elastic distortion: length and displacement, in voxels
_WAVE_COUNT = 8
_APPEARANCE = ("colors", "intensity")


def move(batch: Batch, scans: int, recipe: Recipe, rng: np.random.Generator) -> Batch:
    """Turn, flip, stretch and shift each scan, and put it on a slope."""
    elastic = recipe.augment == "elastic"
    # Upright scans keep their heights above the ground, by which surveys define their classes.
    stretch = np.ones((scans, 1, 3))
    stretch[..., : 3 if elastic else 2] = rng.uniform(0.9, 1.1, (scans, 1, 1))
    stretch[..., 0] *= rng.choice([-1, 1], (scans, 1))
    matrices = _turns(rng.uniform(0, 2 * np.pi, scans)) * stretch
    downhill = _turns(rng.uniform(0, 2 * np.pi, scans))[:, 0, :2]
    matrices[:, :2, 2] = (
        downhill * (recipe.slope or 0) * rng.random((scans, 1)) ** 2
    )  # Most ground is gentle.
    if elastic:
        for axes in ([2, 0, 1], [1, 2, 0]):  # a turn about z becomes a tilt about x, then y
            matrices = matrices @ _turns(rng.uniform(-1, 1, scans) * np.pi / 64)[:, axes][:, :, axes]
    batch = batch.transformed(matrices, rng.uniform(0, PERIOD, 3))
    return batch._replace(points=_jitter(_distort(batch.points, rng), 0.25, rng)) if elastic else batch


def tint(
    features: dict[str, Tensor], sample: Tensor, scans: int, rng: np.random.Generator
) -> dict[str, Tensor]:
    """Vary each scan's colours and intensity."""
    features = dict(features)
    for name in filter(features.__contains__, _APPEARANCE):
        gain = rng.uniform(0.85, 1.15, (scans, 1))
        cast = rng.uniform(-0.1, 0.1, (scans, features[name].shape[1]))
        own = features[name].new_tensor(np.hstack([gain, cast])).index_select(0, sample)
        features[name] = _jitter(features[name] * own[:, :1] + own[:, 1:], 0.1, rng)
    return features


def _turns(angles: np.ndarray) -> np.ndarray:
    return np.stack([turn(angle) for angle in angles])


def _jitter(values: Tensor, deviation: float, rng: np.random.Generator) -> Tensor:
    noise = torch.Generator(values.device).manual_seed(int(rng.integers(2**63)))
    return torch.empty_like(values).normal_(0, deviation, generator=noise).add_(values)


def _distort(points: Tensor, rng: np.random.Generator) -> Tensor:
    """Add a smooth random displacement, made of waves."""
    lengths, heights = np.repeat(_WAVES, _WAVE_COUNT, axis=0).T
    frequencies = points.new_tensor(rng.normal(size=(3, len(lengths))) / lengths)
    phases = points.new_tensor(rng.uniform(0, 2 * np.pi, len(lengths)))
    moves = points.new_tensor(
        rng.normal(size=(len(lengths), 3)) * heights[:, None] * np.sqrt(2 / _WAVE_COUNT)
    )
    return points + torch.addmm(phases, points, frequencies).sin_() @ moves

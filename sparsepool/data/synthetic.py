"""Synthetic indoor scans.

The constants are chosen so that, at 2 cm voxels and at each coarser level of a U-Net, the rooms have as many
sites and neighbours as ScanNet's. Flat, evenly sampled surfaces would flatter a sparse convolution.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .cloud import Cloud
from .furnishing import FLOOR, WALL, Part, furnish
from .rotation import turn

_SPACING = 0.026  # between points, before thinning
_JITTER = 0.3  # along the surface, in spacings
_NOISE = 0.002  # metres
_BUMPS = ((0.9, 0.015), (0.2, 0.006))  # wavelength and height, in metres
_MEAN_DENSITY, _DENSITY_SPREAD = 0.73, 0.25  # the share of points that thinning keeps
_HOLE_LEVEL = 1.0  # in standard deviations


def synthetic_room(seed: int, *, size: tuple[float, float, float] | None = None) -> Cloud:
    """A furnished room as a hand-held scanner might record it: bumpy, noisy and with holes.

    Points are in metres with z up, and labels are NYU40 ids, as in ScanNet. `size` is the room's width, depth
    and height. It is drawn from the seed by default, which gives about 90,000 points.
    """
    rng = np.random.default_rng(seed)
    extent = np.asarray(_random_size(rng) if size is None else size, dtype=float)
    if extent.shape != (3,) or not ((extent >= 1) & (extent <= 100)).all():
        raise ValueError(f"size must be a width, a depth and a height of 1 to 100 metres, got {size}")

    parts = furnish(extent, rng)
    surfaces = [_sample(part, extent, rng) for part in parts]
    for index, part in enumerate(parts):
        if part.label in (WALL, FLOOR):
            surfaces[index] = _uncovered(surfaces[index], parts)
    points = np.concatenate(surfaces)
    owner = np.repeat(np.arange(len(parts)), [len(surface) for surface in surfaces])

    keep = rng.random(len(points)) < _MEAN_DENSITY + _DENSITY_SPREAD * _waves(points, 0.7, rng)
    keep &= 0.9 * _waves(points, 1.6, rng) + 0.45 * _waves(points, 0.35, rng) < _HOLE_LEVEL
    points, owner = points[keep], owner[keep]
    for wavelength, height in _BUMPS:
        points += height * np.stack([_waves(points, wavelength, rng) for _ in range(3)], axis=1)
    points += rng.normal(0, _NOISE, points.shape)

    light = 1 + 0.1 * _waves(points, 1.5, rng)
    colors = np.array([part.color for part in parts])[owner] * light[:, None]
    colors += rng.normal(0, 0.03, colors.shape)
    labels = np.array([part.label for part in parts], dtype=np.int64)[owner]
    return Cloud(points, colors.clip(0, 1).astype(np.float32), labels)


def _random_size(rng: np.random.Generator) -> tuple[float, float, float]:
    height, aspect, area = rng.uniform(2.2, 2.7), rng.uniform(1, 1.5), 38 - 21 * rng.random()
    return np.sqrt(area * aspect), np.sqrt(area / aspect), height


def _sample(part: Part, room: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Points on those faces of a box that can be seen from inside the room."""
    low, high = np.reshape(part.box, (3, 2)).T
    flat = (low == high).any()
    faces = []
    for axis, level in _faces(low, high):
        face = _jittered_grid(np.delete(low, axis), np.delete(high, axis), rng)
        face = np.insert(face, axis, level, axis=1) @ turn(part.angle) + (*part.position, 0)
        against_wall = ((face[:, :2] < 0.01) | (face[:, :2] > room[:2] - 0.01)).any(axis=1)
        faces.append(face if flat else face[~against_wall])
    return np.concatenate(faces)


def _uncovered(points: np.ndarray, parts: list[Part]) -> np.ndarray:
    """The points of a wall or the floor that no furniture hides."""
    axes = np.ascontiguousarray(points.T, dtype=np.float32)
    hidden = np.zeros(len(points), dtype=bool)
    for part in parts:
        if part.label not in (WALL, FLOOR):
            x, y, z = turn(part.angle).astype(np.float32) @ (
                axes - np.array([[*part.position, 0]], np.float32).T
            )
            x0, x1, y0, y1, z0, z1 = part.box
            hidden |= (x0 < x) & (x < x1) & (y0 - 0.01 < y) & (y < y1) & (z0 - 0.11 < z) & (z < z1)
    return points[~hidden]


def _faces(low: np.ndarray, high: np.ndarray) -> Iterator[tuple[int, float]]:
    """Each face as its normal's axis and its place on that axis. A scanner misses the underside."""
    for axis in range(3):
        yield axis, high[axis]
        if axis < 2 and low[axis] < high[axis]:
            yield axis, low[axis]


def _jittered_grid(low: np.ndarray, high: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    counts = np.round((high - low) / _SPACING).astype(int)
    cells = np.indices(tuple(counts)).reshape(2, -1).T + 0.5
    cells += rng.uniform(-_JITTER, _JITTER, cells.shape)
    return low + cells / np.maximum(counts, 1) * (high - low)


def _waves(points: np.ndarray, wavelength: float, rng: np.random.Generator, count: int = 8) -> np.ndarray:
    """A smooth random field with mean 0 and variance 1, at the points."""
    frequencies = rng.normal(0, 2 * np.pi / wavelength / np.sqrt(3), (3, count))
    phases = (points @ frequencies + rng.uniform(0, 2 * np.pi, count)).astype(np.float32)
    return np.sin(phases).sum(axis=1) * np.sqrt(2 / count)

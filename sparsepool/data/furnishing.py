"""The floor plan of a synthetic room: walls and furniture, all made of boxes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .rotation import turn

# NYU40 ids. Clutter is none of ScanNet's 20 classes, so training ignores it.
WALL, FLOOR, CABINET, BED, CHAIR, SOFA, TABLE, DOOR, WINDOW, BOOKSHELF, PICTURE = range(1, 12)
CURTAIN, CLUTTER = 16, 40

# A box as (x0, x1, y0, y1, z0, z1) in its object's frame: x across, y from the back to the front, z up.
Box = tuple[float, float, float, float, float, float]


class Part(NamedTuple):
    """A box, turned about z and then moved."""

    box: Box
    angle: float
    position: np.ndarray  # [2]
    label: int
    color: np.ndarray  # [3]


class Kind(NamedTuple):
    """What is typical of a class: width, depth and height in metres, and colour."""

    size: tuple[float, float, float]
    color: tuple[float, float, float]
    lift: float = 0.0  # above the floor


KINDS = {
    CABINET: Kind((0.9, 0.5, 1.2), (0.62, 0.47, 0.32)),
    BED: Kind((1.4, 1.9, 0.55), (0.62, 0.62, 0.75)),
    CHAIR: Kind((0.48, 0.48, 0.9), (0.25, 0.28, 0.35)),
    SOFA: Kind((1.7, 0.85, 0.85), (0.45, 0.25, 0.25)),
    TABLE: Kind((1.2, 0.8, 0.75), (0.7, 0.55, 0.35)),
    DOOR: Kind((0.9, 0.06, 2.0), (0.5, 0.35, 0.22)),
    WINDOW: Kind((1.1, 0.08, 1.0), (0.65, 0.8, 0.92), lift=0.95),
    BOOKSHELF: Kind((0.9, 0.32, 1.8), (0.4, 0.3, 0.25)),
    PICTURE: Kind((0.65, 0.04, 0.5), (0.4, 0.5, 0.35), lift=1.3),
    CURTAIN: Kind((0.8, 0.16, 2.0), (0.35, 0.5, 0.55), lift=0.15),
    CLUTTER: Kind((0.3, 0.3, 0.3), (0.5, 0.5, 0.5)),
}
_ALONG_WALLS = (DOOR, BED, SOFA, WINDOW, BOOKSHELF, CABINET, CURTAIN, PICTURE, CABINET, PICTURE)
_STANDING_FREE = (TABLE, CHAIR, CHAIR, CHAIR, CHAIR, CLUTTER, CLUTTER, CLUTTER, CLUTTER)
_PLACING_TRIES = 30


def furnish(size: np.ndarray, rng: np.random.Generator) -> list[Part]:
    """The floor, walls and furniture of a room that reaches from the origin to `size`."""
    width, depth, height = size
    floor_color, wall_color = _shade((0.5, 0.43, 0.36), rng), _shade((0.8, 0.78, 0.73), rng)
    parts = [Part((0, width, 0, depth, 0, 0), 0.0, np.zeros(2), FLOOR, floor_color)]
    for side in range(4):
        angle, corner, length = _wall(side, size)
        parts.append(Part((0, length, 0, 0, 0, height), angle, corner, WALL, wall_color))

    taken: list[np.ndarray] = []
    for label in _ALONG_WALLS + _STANDING_FREE:
        kind = KINDS[label]
        extent = kind.size * rng.uniform(0.85, 1.15, 3)
        color = _shade(kind.color, rng)
        for _ in range(_PLACING_TRIES):
            angle, position = _propose(label, extent, size, rng)
            bounds = _footprint(extent, angle, position)
            inside = (bounds[0] > -0.01).all() and (bounds[1] < size[:2] + 0.01).all()
            if inside and not any((bounds[0] < t[1]).all() and (t[0] < bounds[1]).all() for t in taken):
                taken.append(bounds)
                boxes = _boxes(label, extent[0], extent[1], kind.lift, kind.lift + extent[2])
                parts += [Part(box, angle, position, label, color) for box in boxes]
                break
    return parts


def _shade(color: tuple[float, float, float], rng: np.random.Generator) -> np.ndarray:
    return rng.normal(color, 0.03) * rng.uniform(0.8, 1.15)


def _wall(side: int, size: np.ndarray) -> tuple[float, np.ndarray, float]:
    """A wall's direction, first corner and length. The room lies to its left."""
    corner = size[:2] * ((0, 0), (1, 0), (1, 1), (0, 1))[side]
    return side * np.pi / 2, corner, size[side % 2]


def _propose(
    label: int, extent: np.ndarray, size: np.ndarray, rng: np.random.Generator
) -> tuple[float, np.ndarray]:
    if label in _STANDING_FREE:
        return rng.uniform(0, 2 * np.pi), rng.uniform(0, size[:2])
    angle, corner, length = _wall(int(rng.integers(4)), size)
    return angle, corner + turn(angle)[0, :2] * rng.random() * (length - extent[0])


def _footprint(extent: np.ndarray, angle: float, position: np.ndarray) -> np.ndarray:
    """The lowest and the highest (x, y) of an object."""
    corners = (np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * extent[:2]) @ turn(angle)[:2, :2] + position
    return np.array([corners.min(0), corners.max(0)])


def _boxes(label: int, width: float, depth: float, bottom: float, top: float) -> Iterator[Box]:
    if label == BED:
        yield 0, width, 0, depth, 0.1, top
        yield 0, width, 0, 0.08, top, top + 0.4
        yield 0.2, width - 0.2, 0.15, 0.55, top, top + 0.12
    elif label == SOFA:
        yield 0.2, width - 0.2, 0.25, depth, 0.05, 0.45
        yield 0, width, 0, 0.25, 0.45, top
        for x in (0, width - 0.2):
            yield x, x + 0.2, 0.25, depth, 0.05, 0.62
    elif label in (TABLE, CHAIR):
        surface = top if label == TABLE else top / 2
        yield 0, width, 0, depth, surface - 0.05, surface
        for x in (0, width - 0.04):
            for y in (0, depth - 0.04):
                yield x, x + 0.04, y, y + 0.04, 0, surface - 0.05
        if label == CHAIR:
            yield 0, width, 0, 0.05, surface, top
    elif label == BOOKSHELF:
        for x in (0, width - 0.03):
            yield x, x + 0.03, 0, depth, 0, top
        for z in np.linspace(0.1, top, 5):
            yield 0, width, 0, depth, z - 0.03, z
    elif label == CURTAIN:
        for fold, x in enumerate(np.arange(0, width - 0.1, 0.1)):
            yield x, x + 0.1, 0, depth / (1 + fold % 2), bottom, top
    else:
        yield 0, width, 0, depth, bottom, top

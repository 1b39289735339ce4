"""Normals from a mesh's faces."""

from __future__ import annotations

from itertools import pairwise

import numpy as np


def vertex_normals(points: np.ndarray, sizes: np.ndarray, corners: np.ndarray) -> np.ndarray | None:
    """For points `[3, N]`, the mean normals `[3, N]` of their faces, weighted by area as Pointcept does.

    Face `i` has the next `sizes[i]` of `corners`. A vertex in no face gets 0. None if there are no faces, or
    if they name vertices that are not there, as after a tool has removed some.
    """
    sizes, corners, count = sizes.astype(np.int64), corners.astype(np.int64), points.shape[1]
    if not len(corners) or corners.min() < 0 or corners.max() >= count:
        return None
    normals, starts = np.zeros((3, count)), np.cumsum(sizes) - sizes
    for size in np.flatnonzero(np.bincount(sizes)[3:]) + 3:
        first = starts[sizes == size]
        faces = [corners.take(first + index) for index in range(size)]  # each corner of all faces
        hub = points.take(faces[0], axis=1)
        spokes = [points.take(corner, axis=1) - hub for corner in faces[1:]]
        for axis in range(3):
            area = sum(a[axis - 2] * b[axis - 1] - a[axis - 1] * b[axis - 2] for a, b in pairwise(spokes))
            for corner in faces:
                normals[axis] += np.bincount(corner, np.where(np.isfinite(area), area, 0), count)
    lengths = np.linalg.norm(normals, axis=0)
    return (normals / np.where(lengths > 0, lengths, 1)).astype(np.float32)

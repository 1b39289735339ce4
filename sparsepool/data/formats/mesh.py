"""Normals from a mesh's faces."""

from __future__ import annotations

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
    for size in np.unique(sizes[sizes > 2]):
        faces = corners[starts[sizes == size] + np.arange(size)[:, None]]  # [size, faces]
        spokes = points.take(faces[1:], axis=1) - points.take(faces[:1], axis=1)
        areas = np.nan_to_num(np.cross(spokes[:, :-1], spokes[:, 1:], axis=0).sum(axis=1), posinf=0, neginf=0)
        for axis in range(3):
            normals[axis] += np.bincount(faces.ravel(), np.tile(areas[axis], size), count)
    lengths = np.linalg.norm(normals, axis=0)
    return (normals / np.where(lengths > 0, lengths, 1)).astype(np.float32)

"""Parts of a scan: its different points, a crop, and how far apart its points lie."""

import numpy as np
import torch

_MIXER = np.uint64(0x9E3779B97F4A7C15)
_PATCHES, _PATCH_POINTS = 3, 400


def distinct(points: np.ndarray) -> np.ndarray:
    """The first row of each different point. Some sensors put every missed return at the origin."""
    keys = np.zeros(len(points), np.uint64)
    for axis in points.T:  # Hashes sort twenty times as fast as rows do.
        keys = (keys ^ (axis + 0.0).view(np.uint64)) * _MIXER  # -0.0 + 0.0 is 0.0
        keys ^= keys >> np.uint64(32)
    if np.diff(np.sort(keys)).all():
        return np.arange(len(points))
    return np.sort(np.unique(keys, return_index=True)[1])


def column(points: np.ndarray, centre: np.ndarray, limit: int) -> np.ndarray:
    """The rows of at most `limit` points, in an upright column around `centre`."""
    if len(points) <= limit:
        return np.arange(len(points))
    distances = np.square(points[:, 0] - centre[0])
    distances += np.square(points[:, 1] - centre[1])
    return np.flatnonzero(distances <= np.partition(distances, limit - 1)[limit - 1])[:limit]


def landmarks(points: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` different points, from all over the scan."""
    some = np.unique(points[:: len(points) // 1000 + 1], axis=0)
    return some[np.unique((np.arange(count) * 2 + 1) * len(some) // (2 * count))]


def spacing(points: np.ndarray) -> float | None:
    """The usual distance from a point to the nearest other. None if there is no other."""
    distances = []
    for centre in landmarks(points, _PATCHES):
        patch = torch.from_numpy(np.unique(points[column(points, centre, _PATCH_POINTS)], axis=0) - centre)
        if len(patch) > 1:
            distances.append(torch.cdist(patch, patch).fill_diagonal_(torch.inf).amin(1))
    return float(torch.cat(distances).median()) if distances else None

"""Small generated surveys: ground (2) with flat roofs (6) and, on request, tree crowns (5)."""

from dataclasses import replace

import laspy
import numpy as np
import pyproj

from sparsepool.data import Cloud

CORNER = np.array([700_000, 6_600_000, 100])
TOWN = {"model": "tiny", "voxel_size": 0.5, "batch_size": 1, "device": "cpu"}
TOWN_WORDS = [word for name, value in TOWN.items() for word in ("--" + name.replace("_", "-"), value)]


def town(seed, points=4000, *, trees=False):
    """30 m across, in map coordinates. Its ground is brighter on one side, and some pulses return twice."""
    rng = np.random.default_rng(seed)
    xy = rng.uniform(0, 30, (points, 2))
    labels = np.where((xy % 10 < 6).all(1), 6, 2)
    z = 6.0 * (labels == 6) + rng.normal(0, 0.03, points)
    if trees:
        labels[(xy[:, 0] % 10 > 6) & (rng.random(points) < 0.75)] = 5
        z += (labels == 5) * rng.uniform(2, 12, points)
    intensity = (
        (rng.normal(800, 150, points) + 10 * xy[:, 0] + 300 * (labels == 6)).round().astype(np.float32)
    )
    fields = {
        "return_number": np.ones(points, np.uint8),
        "number_of_returns": rng.integers(1, 3, points, np.uint8),
    }
    return Cloud((np.c_[xy, z] + CORNER).round(3), labels=labels, intensity=intensity, fields=fields)


def rows_of(cloud, rows):
    fields = {name: values[rows] for name, values in cloud.fields.items()}
    return Cloud(
        cloud.points[rows], labels=cloud.labels[rows], intensity=cloud.intensity[rows], fields=fields
    )


def joined(*clouds):
    parts = {
        name: np.concatenate([getattr(cloud, name) for cloud in clouds])
        for name in ("points", "labels", "intensity")
    }
    return Cloud(
        **parts,
        fields={name: np.concatenate([cloud.fields[name] for cloud in clouds]) for name in clouds[0].fields},
    )


def moved(cloud, scale=1, shift=0):
    return replace(cloud, points=cloud.points * scale + shift)


def save(path, cloud, crs=None, **columns):
    header = laspy.LasHeader(version="1.4", point_format=8)
    header.offsets = cloud.points.min(0).round()
    header.scales = np.full(3, 0.001 if np.ptp(cloud.points[:, 0]) > 1 else 1e-7)
    if crs:
        header.add_crs(pyproj.CRS(crs))
    tile = laspy.LasData(header)
    tile.xyz, tile.classification, tile.intensity = (
        cloud.points,
        cloud.labels,
        cloud.intensity.astype(np.uint16),
    )
    for name, values in (cloud.fields | columns).items():
        tile[name] = values
    path.parent.mkdir(parents=True, exist_ok=True)
    tile.write(path)
    return path

import itertools

import numpy as np
import pytest

from sparsepool.data import synthetic_room

# Twelve ScanNet scans at 2 cm: sites, and mean active cells of the 27, at each level of a U-Net.
SCANNET_SITES = [1004e3, 596e3, 195e3, 51e3, 12e3]
SCANNET_NEIGHBORS = [4.8, 9.9, 12.4, 13.4, 14.1]
SCANNET_TILE_OFFSETS = [7.3, 13.5]
PLACES = np.array([1 << 32, 1 << 16, 1])


def voxel_keys(seeds):
    """One sorted key a site, for rooms turned at random: the batch index, then 16 bits an axis."""
    rng = np.random.default_rng(0)
    keys = []
    for index, seed in enumerate(seeds):
        angle = rng.uniform(0, 2 * np.pi)
        turn = np.array([[np.cos(angle), -np.sin(angle), 0], [np.sin(angle), np.cos(angle), 0], [0, 0, 1]])
        cells = np.floor(synthetic_room(seed).points @ turn / 0.02).astype(np.int64)
        keys.append(np.unique((cells - cells.min(0) + 64) @ PLACES) + (index << 48))
    return np.concatenate(keys)


def halve(keys):
    cells = keys[:, None] // PLACES % (1 << 16)
    return np.unique((keys >> 48 << 48) + (cells >> 1) @ PLACES)


def active_cells(keys):
    queries = (keys + step for step in np.array(list(itertools.product((-1, 0, 1), repeat=3))) @ PLACES)
    return np.array([keys[np.searchsorted(keys, query) % len(keys)] == query for query in queries])


def offsets_per_tile(active):
    """Offsets used by 64 rows, sorted by their masks in Gray order with the rarest offset on top."""
    rank = sum(
        active[offset].astype(np.int32) << bit for bit, offset in enumerate(np.argsort(-active.sum(1)))
    )
    for shift in (1, 2, 4, 8, 16):
        rank ^= rank >> shift
    order = np.argsort(rank)[: len(rank) // 64 * 64]
    return active[:, order].reshape(27, -1, 64).any(2).sum(0).mean()


def statistics():
    keys = voxel_keys(range(12))
    sites, neighbors, tile_offsets = [], [], []
    for _ in range(5):
        active = active_cells(keys)
        sites.append(len(keys))
        neighbors.append(active.sum(0).mean())
        tile_offsets.append(offsets_per_tile(active))
        keys = halve(keys)
    return sites, neighbors, tile_offsets[:2]


def test_twelve_rooms_are_as_ragged_as_real_scans():
    sites, neighbors, tile_offsets = statistics()
    assert sites == pytest.approx(SCANNET_SITES, rel=0.1)
    assert neighbors == pytest.approx(SCANNET_NEIGHBORS, rel=0.1)
    assert tile_offsets == pytest.approx(SCANNET_TILE_OFFSETS, rel=0.1)


def test_first_room_is_as_large_as_a_real_scan():
    assert len(voxel_keys([0])) == pytest.approx(104e3, rel=0.1)


def test_seed_decides_the_room():
    first, again, other = (synthetic_room(seed, size=(3, 3, 2)) for seed in (5, 5, 6))
    for name in ("points", "colors", "labels"):
        assert np.array_equal(getattr(first, name), getattr(again, name))
        assert not np.array_equal(getattr(first, name), getattr(other, name))


def test_room_is_a_labelled_cloud_of_the_given_size():
    room = synthetic_room(1, size=(5, 4, 2.5))
    assert (room.points.dtype, room.colors.dtype, room.labels.dtype) == (np.float64, np.float32, np.int64)
    assert room.points.max(0) == pytest.approx((5, 4, 2.5), abs=0.1)
    assert room.colors.min() >= 0 and room.colors.max() <= 1
    assert np.abs(room.points[room.labels == 2, 2]).max() < 0.1
    assert {1, 2, 4, 5, 7, 8} <= set(room.labels)


@pytest.mark.parametrize("size", [(3, 3), (3, 0, 2), (3, float("nan"), 2)])
def test_bad_size_is_refused(size):
    with pytest.raises(ValueError, match="size must be"):
        synthetic_room(0, size=size)

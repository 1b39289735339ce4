import numpy as np
import pytest
import torch

from sparsepool.compat.spconv.utils import PointToVoxel, gather_features_by_pc_voxel_id

SIZE, RANGE = [0.05, 0.1, 0.3], [0, -0.4, -3, 0.7, 0.4, 1]


def test_voxels_come_in_the_order_of_their_first_points(device):
    points = [
        [2.5, 0.5, 1],
        [0.5, 1.5, 2],
        [9, 0, 3],
        [2.1, 0.9, 4],
        [2.2, 0.2, 5],
        [1, 1, 6],
        [torch.nan, 0, 7],
    ]
    points, voxelize = (
        torch.tensor(points, device=device),
        PointToVoxel([1, 1], [0, 0, 3, 2], 3, 2, 2, device),
    )
    voxels, indices, counts, ids = voxelize.generate_voxel_with_id(points)
    assert voxels[..., 2].tolist() == [[1, 4], [2, 0]]
    assert (indices.tolist(), counts.tolist()) == ([[0, 2], [1, 0]], [2, 1])
    assert ids.tolist() == [0, 1, -1, 0, 0, -1, -1]
    assert voxelize(points, empty_mean=True)[0][..., 2].tolist() == [[1, 4], [2, 2]]
    assert gather_features_by_pc_voxel_id(counts, ids, -5).tolist() == [2, 1, -5, 2, 2, -5, -5]


def test_no_points_inside(device):
    for points in torch.zeros(0, 4), torch.full((3, 4), 100.0):
        results = PointToVoxel(SIZE, RANGE, 4, 10, 5, device)(points.to(device), empty_mean=True)
        assert [result.shape for result in results] == [(0, 5, 4), (0, 3), (0,)]


def on_the_borders(dtype):
    """Points of which many lie on a border between cells, where float32 and float64 disagree."""
    return (torch.randint(-10, 80, (3000, 4), dtype=torch.float64) / 100).to(dtype)


def test_cells_are_found_in_float32(device):
    points = on_the_borders(torch.float32)
    _, indices, _, ids = PointToVoxel(SIZE, RANGE, 4, 3000, 5, device).generate_voxel_with_id(
        points.to(device)
    )
    inside = (ids >= 0).cpu()
    cells, exact = (
        np.floor((points[inside, :3].numpy() - np.array(RANGE[:3], dtype)) / np.array(SIZE, dtype))
        for dtype in (np.float32, np.float64)
    )
    assert indices[ids[ids >= 0]].flip(1).tolist() == cells.tolist() != exact.tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("most", [100, 3000])
def test_voxels_match_spconv(device, oracle, dtype, most):
    points = on_the_borders(dtype)
    ours, theirs = (
        PointToVoxel(SIZE, RANGE, 4, most, 3, device),
        oracle.utils.PointToVoxel(SIZE, RANGE, 4, most, 3),
    )
    for name in "vsize", "coors_range", "grid_size", "grid_stride":
        assert getattr(ours, name) == getattr(theirs, name)
    results = ours.generate_voxel_with_id(points.to(device)), theirs.generate_voxel_with_id(points)
    for actual, expected in zip(*results, strict=True):
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: PointToVoxel(SIZE, RANGE[:4], 4, 10, 5), "twice as many"),
        (lambda: PointToVoxel([0, 1, 1], RANGE, 4, 10, 5), "positive sizes"),
        (lambda: PointToVoxel(SIZE, RANGE[::-1], 4, 10, 5), "cells on each axis"),
        (lambda: PointToVoxel(SIZE, RANGE, 2, 10, 5), "num_point_features"),
        (lambda: PointToVoxel(SIZE, RANGE, 4, 0, 5), "max_num_voxels"),
        (lambda: PointToVoxel(SIZE, RANGE, 4, 10, 5)(torch.zeros(6, 5)), r"expected \[N, 4\]"),
    ],
)
def test_bad_arguments(act, message):
    with pytest.raises(ValueError, match=message):
        act()

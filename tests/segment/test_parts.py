from pathlib import Path

import numpy as np
import pytest
import torch

from sparsepool.data import Classes, Cloud
from sparsepool.segment.augment import augment
from sparsepool.segment.batches import crop
from sparsepool.segment.from_data import class_weights, find_voxel_size
from sparsepool.segment.outputs import output_paths
from sparsepool.segment.recipe import Recipe
from sparsepool.segment.scans import Batch, Scan, prepare
from sparsepool.segment.scores import confusion, metrics
from sparsepool.segment.segmenter import GROUND_CELLS, heights
from sparsepool.segment.survey import survey
from sparsepool.segment.tiles import tiles

RNG = np.random.default_rng(0)
FIELD = RNG.uniform(-500, 500, (20_000, 3)).astype(np.float32)


def test_metrics_by_hand():
    matrix = confusion(np.array([0, 0, 0, 1, -1]), np.array([0, 0, 2, 1, 3]), 4)
    found = metrics(matrix, Classes((5, 6, 7, 8), tuple("abcd")))
    assert [row["iou"] for row in found["classes"]] == [2 / 3, 1, 0, None]
    assert (found["miou"], found["accuracy"]) == pytest.approx((5 / 9, 3 / 4))


@pytest.mark.parametrize(
    "points",
    [FIELD, FIELD / 100, FIELD * [1, 0, 1], FIELD * [0, 0, 1], np.concatenate([FIELD, FIELD[:5000] * 0])],
    ids=["wide", "dense", "wall", "pole", "repeated"],
)
def test_tiles_are_small_and_label_each_point_once(points):
    found = list(tiles(points, 3000, 0.5))
    assert max(len(rows) for rows, _ in found) <= 3000
    assert sorted(np.concatenate([rows[core] for rows, core in found])) == list(range(len(points)))


def test_tile_has_a_margin_around_its_core():
    for rows, core in tiles(FIELD, 3000, 0.5):
        inner = FIELD[rows[core], :2]
        near = ((FIELD[:, :2] > inner.min(0) - 31) & (FIELD[:, :2] < inner.max(0) + 31)).all(1)
        assert set(near.nonzero()[0]) <= set(rows)


def test_crop_is_a_column_whose_rows_stay_together():
    part = crop(Scan(FIELD, {"colors": FIELD}, np.arange(len(FIELD))), 500, RNG)
    assert len(part.points) == 500 and np.array_equal(part.inputs["colors"], FIELD[part.labels])
    assert np.abs(part.points[:, :2]).max() < 200 < np.ptp(part.points[:, 2])


@pytest.mark.parametrize("cache_bytes", [0, 1e9])
def test_large_scan_is_read_once_and_kept_in_pieces(tmp_path, monkeypatch, cache_bytes):
    monkeypatch.setattr("sparsepool.segment.survey._PIECE_POINTS", 6000)
    path = tmp_path / "a.npy"
    np.save(path, np.rec.fromarrays([*FIELD.T, np.arange(len(FIELD))], names="x,y,z,label"))
    (summary,) = survey([path], 1, cache_bytes)
    path.unlink()
    points, _, rows = summary.scan()
    assert sorted(np.concatenate([rows[piece] for piece in summary.pieces])) == list(range(len(FIELD)))
    assert np.ptp(points - FIELD[rows], axis=0).max() < 1e-3
    assert [np.ptp(points[piece, :2], axis=0).max() < 501 for piece in summary.pieces] == [True] * 4


def test_map_coordinates_keep_their_millimetres():
    points = np.array([[0, 0, 0], [0.001, 0.002, 0.003]]) + 6e6
    assert np.diff(prepare(Cloud(points)).points, axis=0)[0] == pytest.approx([0.001, 0.002, 0.003], abs=1e-8)


def test_heights_are_above_the_lowest_point_of_each_column(device):
    scans = [Scan(FIELD[:300] / 2, {}, None), Scan(FIELD[300:600] / 2, {}, None)]
    batch = Batch.of(scans, ())
    found = heights(batch.to(device), 0.5).cpu()
    for column, width in enumerate(GROUND_CELLS):
        cells = torch.column_stack([batch.sample, (batch.points[:, :2] / (0.5 * width)).floor()])
        lowest = batch.points[:, 2].where((cells[:, None] == cells).all(2), torch.inf).amin(1)
        torch.testing.assert_close(found[:, column], (batch.points[:, 2] - lowest) / 0.5)


def test_upright_augmentation_keeps_heights_and_normals_true():
    normal = np.array([0.6, 0, 0.8], np.float32)
    plane = (FIELD[:50] - np.outer(FIELD[:50] @ normal, normal)) / 100
    batch = Batch.of([Scan(plane, {"normals": np.tile(normal, (50, 1))}, None)] * 2, ["normals"])
    points, inputs, _ = augment(batch, 2, Recipe(), 0.1, RNG)
    for rows in (slice(50), slice(50, None)):
        moved = points[rows] - points[rows][0]
        assert moved[:, 2].numpy() == pytest.approx(plane[:, 2] - plane[0, 2], abs=1e-4)
        assert (moved * inputs["normals"][rows]).sum(1).abs().max() < 1e-4
    assert not torch.allclose(points[:50], points[50:], atol=0.1)


def test_balanced_weights_favour_rare_classes_within_bounds():
    counts = np.array([90_000, 10_000, 1, 0])
    weights = class_weights("balanced", counts)
    assert weights / weights[0] == pytest.approx([1, 3, 30, 30], rel=1e-3)
    assert np.average(weights, weights=counts) == pytest.approx(1)


@pytest.mark.parametrize(("spacing", "size"), [(0.03, 0.05), (0.3, 0.5), (9, 20)])
def test_voxel_size_follows_the_spacing_and_ignores_repeats(spacing, size):
    plane = np.indices((60, 60, 1)).reshape(3, -1).T * spacing
    assert find_voxel_size(Scan(np.concatenate([np.zeros((200_000, 3)), plane]), {}, None)) == size


def test_scans_of_one_name_get_different_outputs():
    out = Path("out")
    assert output_paths([Path("d/a/x.laz"), Path("d/b/x.laz")], out, None) == [
        out / "a/x.laz",
        out / "b/x.laz",
    ]
    assert output_paths([Path("x.bin"), Path("y.bin")], Path("v1.2"), None)[1] == Path("v1.2/y.label")
    with pytest.raises(ValueError, match="would both be written"):
        output_paths([Path("x.ply"), Path("x.pcd")], out, None)

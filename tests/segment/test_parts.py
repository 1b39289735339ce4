import threading
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from sparsepool.data import SCANNET20, Classes
from sparsepool.segment import augment
from sparsepool.segment.class_list import parse_list, settle
from sparsepool.segment.from_data import class_weights, find_voxel_size
from sparsepool.segment.labelling import one_ahead
from sparsepool.segment.optimizing import make_optimizer, set_step
from sparsepool.segment.outputs import output_paths
from sparsepool.segment.recipe import UNET34, Recipe
from sparsepool.segment.sampling import column, distinct, spacing
from sparsepool.segment.scans import Reader, Scan
from sparsepool.segment.scores import confusion, metrics
from sparsepool.segment.segmenter import Batch
from sparsepool.segment.surroundings import Surroundings
from sparsepool.segment.survey import Survey
from sparsepool.segment.tiles import tiles

RNG = np.random.default_rng(0)
FIELD = RNG.uniform(-500, 500, (20_000, 3))


def test_metrics_by_hand():
    matrix = confusion(np.array([0, 0, 0, 1, -1]), np.array([0, 0, 2, 1, 3]), 4)
    found = metrics(matrix, 5, Classes((5, 6, 7, 8), tuple("abcd")))
    assert [row["iou"] for row in found["classes"]] == [2 / 3, 1, 0, None]
    scores = [found[name] for name in ("miou", "accuracy", "mean_accuracy", "ignored")]
    assert scores == pytest.approx([5 / 9, 3 / 4, 5 / 6, 1 / 5])


@pytest.mark.parametrize("voxel_size", [0.5, 0])
@pytest.mark.parametrize(
    "points",
    [FIELD + 6e6, FIELD / 100, FIELD * [1, 0, 1], FIELD * [0, 0, 1], np.r_[FIELD, FIELD[:5000] * 0]],
    ids=["wide", "dense", "wall", "pole", "repeated"],
)
def test_tiles_are_small_and_label_each_point_once(points, voxel_size):
    found = list(tiles(points, 3000, voxel_size))
    assert max(len(rows) for rows, _ in found) <= 3000
    assert sorted(np.concatenate([rows[core] for rows, core in found])) == list(range(len(points)))


def test_a_thread_makes_one_item_ahead_and_passes_its_error_on():
    made = []

    def items():
        for item in range(3):
            made.append(threading.get_ident())
            yield item
        raise ValueError("damaged")

    ahead = one_ahead(items())
    for expected in range(3):
        assert next(ahead) == expected and len(made) <= expected + 2
    assert threading.get_ident() not in made
    with pytest.raises(ValueError, match="damaged"):
        next(ahead)


def test_tile_has_a_margin_around_its_core():
    for rows, core in tiles(FIELD, 3000, 0.5):
        inner = FIELD[rows[core], :2]
        near = ((FIELD[:, :2] > inner.min(0) - 31) & (FIELD[:, :2] < inner.max(0) + 31)).all(1)
        assert set(near.nonzero()[0]) <= set(rows)


def test_crop_is_the_nearest_points_seen_from_above():
    distances = np.linalg.norm(FIELD[:, :2] - FIELD[7, :2], axis=1)
    assert set(column(FIELD, FIELD[7], 500)) == set(distances.argsort()[:500])


def test_distinct_keeps_the_first_of_equal_points():
    points = np.r_[RNG.integers(-6, 6, (3000, 3)), [[0.0, 0, 0], [-0.0, 0, 0]]]
    assert distinct(points).tolist() == sorted(np.unique(points, axis=0, return_index=True)[1])


def test_spacing_ignores_a_heap_at_the_origin():
    plane = np.indices((60, 60, 1)).reshape(3, -1).T * 0.3 + 5
    assert spacing(np.r_[np.zeros((200_000, 3)), plane]) == pytest.approx(0.3)


@pytest.mark.parametrize("cache_bytes", [0, 1e9])
def test_large_scan_is_read_once_and_kept_in_pieces(tmp_path, monkeypatch, cache_bytes):
    monkeypatch.setattr("sparsepool.segment.survey._PIECE_POINTS", 6000)
    path = tmp_path / "a.npy"
    np.save(path, np.rec.fromarrays([*FIELD.T, np.arange(len(FIELD))], names="x,y,z,label"))
    (summary,) = Survey(1, cache_bytes).read([path], Reader(), training=True)
    path.unlink()
    points, _, rows, *_ = summary.scan()
    assert sorted(np.concatenate([rows[piece] for piece in summary.pieces])) == list(range(len(FIELD)))
    assert np.array_equal(points, FIELD[rows])
    assert [np.ptp(points[piece, :2], axis=0).max() < 501 for piece in summary.pieces] == [True] * 4


def heights(points, minima=(), planes=(), sample=None):
    sample = torch.zeros_like(points[:, 0], dtype=torch.int32) if sample is None else sample
    return Surroundings(points, sample, (*minima, *planes), None).heights(minima, planes).cpu()


def rough_ground(count, width):
    return torch.rand(count, 3, dtype=torch.float64) * torch.tensor([width, width, 0.9])


def test_minima_are_the_lowest_points_of_each_scans_columns(device):
    points, sample, widths = rough_ground(1600, 24) - 12, torch.arange(1600).int() % 2, (4, 16, 64)
    points[:, 2] += 30 * sample
    found = heights(points.to(device), widths, sample=sample.to(device))
    for place, width in enumerate(widths):
        cells = torch.column_stack([sample, (points[:, :2] / width).floor()])
        lowest = points[:, 2].where((cells[:, None] == cells).all(2), torch.inf).amin(1)
        torch.testing.assert_close(found[:, place], (points[:, 2] - lowest).float())


@pytest.mark.parametrize("slope", [0, 0.2])
def test_planes_find_the_ground_under_a_roof_and_on_a_slope(device, slope):
    points = rough_ground(20_000, 112) * torch.tensor([1, 1, 0])
    truth = 12.0 * ((points[:, :2] - 56).abs() < 10).all(1)  # The roof covers a whole column.
    points[:, 2] = truth + slope * (0.6 * points[:, 0] + 0.8 * points[:, 1])
    errors = (heights(points.to(device), planes=(16,))[:, 0] - truth).abs()
    assert errors.median() < 0.1 and errors.max() < 1  # A column's minimum is off by up to 4.5 on the slope.


def test_strays_at_one_depth_under_a_dense_floor_change_no_height(device):
    floor, strays = rough_ground(20_000, 40), rough_ground(40, 40) - torch.tensor([0, 0, 50])
    clean, noisy = (
        heights(points.to(device), (4, 64), (4, 16)) for points in (floor, torch.cat([floor, strays]))
    )
    assert torch.equal(noisy[: len(floor)], clean)


def test_upright_augmentation_keeps_heights_and_normals_true():
    normal = np.array([0.6, 0, 0.8])
    plane = (FIELD[:50] - np.outer(FIELD[:50] @ normal, normal)) / 100
    scan = Scan(np.r_[plane, np.add(plane, [0, 0, 2])], {"normals": np.tile(normal, (100, 1))}, None)
    points, inputs, _ = augment.move(
        Batch.of([scan] * 2, ["normals"]), 2, Recipe(slope=1), np.random.default_rng(0)
    )
    for moved, normals in zip(points.view(2, 2, 50, 3), inputs["normals"].view(2, 2, 50, 3), strict=True):
        assert (moved[1] - moved[0]).numpy() == pytest.approx(np.tile([0, 0, 2], (50, 1)))
        assert ((moved[0] - moved[0, 0]) * normals[0]).sum(1).abs().max() < 1e-9
        assert (moved[0, :, 2] - torch.from_numpy(plane[:, 2])).std() > 1e-3  # It stands on a slope.
    assert not torch.allclose(points[:100], points[100:], atol=0.1)


def test_unet34_follows_the_schedule_of_pointcept():
    recipe = replace(UNET34, steps=200)
    ours, theirs = (make_optimizer(recipe, torch.nn.Linear(1, 1)) for _ in range(2))
    cycle = torch.optim.lr_scheduler.OneCycleLR(
        theirs, 0.05, 200, pct_start=0.05, div_factor=10, final_div_factor=1e4
    )
    for step in range(200):
        set_step(recipe, ours, step)
        for name in ("lr", "momentum"):
            assert ours.param_groups[0][name] == pytest.approx(theirs.param_groups[0][name])
        theirs.step()
        cycle.step()


LABELS = Counter({-1: 900, 1: 5, 2: 50, 3: 10, 4: 5, 5: 10, 6: 20})


@pytest.mark.parametrize(
    ("text", "ids", "places"),
    [
        ("2,4+3+5=trees,6", (2, 4, 6), [-1, -1, 0, 1, 1, 1, 2, -1]),
        ("5=trees,2,3=trees,6", (5, 2, 6), [-1, -1, 1, 0, -1, 0, 2, -1]),
        ("2,6,*=other", (2, 6, 1), [-1, 2, 0, 2, 2, 2, 1, 2]),
        ("2,*=trees,5=trees", (2, 5), [-1, 1, 0, 1, 1, 1, 1, 1]),
        ("2,6,*=ignore", (2, 6), [-1, -1, 0, -1, -1, -1, 1, -1]),
        ("2,6,3+5=ignore", (2, 6), [-1, -1, 0, -1, -1, -1, 1, -1]),
        ("2,6,1=ignore,*=other", (2, 6, 3), [-1, -1, 0, 2, 2, 2, 1, -1]),
    ],
)
def test_class_lists(text, ids, places):
    classes = settle(parse_list(text, [Path("a.las")]), LABELS)
    assert classes.ids == ids and classes.index(np.array([-1, 1, 2, 3, 4, 5, 6, 9])).tolist() == places


def test_list_that_leaves_out_too_much_is_refused():
    with pytest.raises(ValueError, match=r"leaves out 30% .* ids 1,3,4,5\. .*\*=ignore"):
        settle(parse_list("2,6", []), LABELS)
    assert settle(parse_list("scannet20", []), Counter({1: 51, 40: 49})) == SCANNET20
    assert settle(parse_list("scannet20,*=ignore", []), Counter({1: 1, 40: 99})) == SCANNET20
    with pytest.raises(ValueError, match="leaves out 51%"):
        settle(parse_list("scannet20", []), Counter({1: 49, 40: 51}))


def test_balanced_weights_favour_rare_classes_within_bounds():
    counts = np.array([90_000, 10_000, 1, 0])
    weights = class_weights("balanced", counts)
    assert weights / weights[0] == pytest.approx([1, 3, 30, 30], rel=1e-3)
    assert np.average(weights, weights=counts) == pytest.approx(1)


@pytest.mark.parametrize(("apart", "size"), [(0.03, 0.05), (0.3, 0.5), (9, 20)])
def test_voxel_size_follows_the_spacing(apart, size):
    assert find_voxel_size(np.indices((60, 60, 1)).reshape(3, -1).T * float(apart)) == size


def test_scans_of_one_name_get_different_outputs():
    out = Path("out")
    assert output_paths([Path("d/a/x.laz"), Path("d/b/x.laz")], out, None) == [
        out / "a/x.laz",
        out / "b/x.laz",
    ]
    assert output_paths([Path("x.bin"), Path("y.bin")], Path("v1.2"), None)[1] == Path("v1.2/y.label")
    assert output_paths([Path("x.bin")], out, None, with_fields=True) == [out / "x.ply"]
    with pytest.raises(ValueError, match="would both be written"):
        output_paths([Path("x.ply"), Path("x.pcd")], out, None)

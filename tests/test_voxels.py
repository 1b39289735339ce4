from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from tolerance import assert_close

import sparsepool as sp

MERGES = {
    "mean": lambda rows: rows.mean(0),
    "sum": lambda rows: rows.sum(0),
    "max": lambda rows: rows.max(0).values,
    "first": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
}


def rows_by_site(coords):
    members = defaultdict(list)
    for row, site in enumerate(coords.tolist()):
        members[tuple(site)].append(row)
    return dict(sorted(members.items()))


def assert_merged(x, features, members, reduce):
    exact = features.detach().cpu().double().requires_grad_()
    expected = torch.stack([MERGES[reduce](exact[rows]) for rows in members.values()])
    grad = torch.randn_like(x.features)
    assert x.coords.dtype == torch.int32 and x.features.dtype == features.dtype
    assert list(map(tuple, x.coords.tolist())) == list(members)
    assert_close(x.features, expected)
    (actual_grad,) = torch.autograd.grad(x.features, features, grad)
    assert_close(actual_grad, torch.autograd.grad(expected, exact, grad.cpu().double())[0])


def on_a_line(places, device, **options):
    points = torch.tensor(places, dtype=torch.float64, device=device)[:, None]
    return sp.voxelize(points, points.float(), options.pop("voxel_size", 1), **options)


@pytest.mark.parametrize("reduce", MERGES)
@pytest.mark.parametrize("dims", [1, 2, 3, 4])
def test_voxelize_merges_the_points_of_each_cell(device, dims, reduce):
    points, batch, sizes = torch.randn(600, dims), torch.randint(3, (600,)), [1.5, 0.9, 2.0, 3.0][:dims]
    features = torch.randn(600, 3).to(device).requires_grad_()
    v = sp.voxelize(points.to(device), features, sizes, batch.to(device), reduce=reduce)
    cells = torch.cat(
        [batch[:, None], torch.from_numpy(np.floor(points.numpy() / np.array(sizes))).long()], 1
    )
    assert_merged(v.tensor, features, rows_by_site(cells), reduce)
    assert v.tensor.coords[v.inverse].tolist() == cells.tolist()
    assert (v.tensor.batch_size, v.tensor.spatial_shape, v.labels) == (3, None, None)


@pytest.mark.parametrize("reduce", MERGES)
def test_coalesce_merges_repeated_sites(device, dtype, reduce):
    coords, features = torch.randint(3, (200, 4)), torch.randn(200, 8).to(device, dtype).requires_grad_()
    x = sp.coalesce(features, coords.to(device), reduce, (3, 4, 5), 6)
    assert_merged(x, features, rows_by_site(coords), reduce)
    assert (x.spatial_shape, x.batch_size) == ((3, 4, 5), 6)


def test_negative_points_round_down(device):
    assert on_a_line([-1.5, -0.5, 0.5, 1.5], device).tensor.coords[:, 1].tolist() == [-2, -1, 0, 1]


def test_cells_are_a_float64_division(device):
    # On a cell's edge, the product with the reciprocal often lands on the other side.
    places = np.concatenate([np.arange(2000) / 10, 6_277_000 + np.arange(2000) / 10])
    v = on_a_line(places.tolist(), device, voxel_size=0.1)
    assert v.tensor.coords[v.inverse, 1].tolist() == np.floor(places / 0.1).tolist()


def test_cells_at_the_ends_of_int32(device):
    assert on_a_line([2**31 - 0.5, -(2**31)], device).tensor.coords[:, 1].tolist() == [-(2**31), 2**31 - 1]


def test_clashing_labels_mark_their_own_voxel(device):
    v = on_a_line([0.1, 0.2, 3.1, 3.2, 5.5], device, labels=np.array([4, 4, 6, 7, 8]))
    assert (v.labels.tolist(), v.inverse.tolist()) == ([4, -1, 8], [0, 0, 1, 1, 2])


@pytest.mark.parametrize("ignore_index", [-1, 0, 255])
def test_label_is_the_commonest_that_is_not_ignored(device, ignore_index):
    places = torch.randint(300, (900,))
    labels = torch.tensor([ignore_index, ignore_index, -7, 3, 2**62])[torch.randint(5, (900,))]

    def commonest(rows):
        votes = Counter(label for label in labels[rows].tolist() if label != ignore_index)
        leaders = [label for label, count in votes.items() if count == max(votes.values())]
        return leaders[0] if len(leaders) == 1 else ignore_index

    v = on_a_line(places.tolist(), device, labels=labels.to(device), ignore_index=ignore_index)
    assert v.labels.tolist() == [commonest(rows) for rows in rows_by_site(places[:, None]).values()]


def test_arrays_of_any_layout_follow_the_tensors_device(device):
    points = np.array([[9, 9], [0, 1], [1, 1]], dtype=">u2")[::-1]
    points.flags.writeable = False
    features = torch.tensor([[1.0], [3], [5]], device=device)
    v = sp.voxelize(
        points, features, np.array(2.0), np.array([0, 0, 1], np.uint8), np.array([7, 7, 200], np.uint8)
    )
    assert v.tensor.coords.tolist() == [[0, 0, 0], [1, 4, 4]]
    assert (v.tensor.features.tolist(), v.labels.tolist()) == ([[2], [5]], [7, 200])
    assert v.tensor.coords.device == v.inverse.device == v.labels.device == features.device


@pytest.mark.parametrize("reduce", MERGES)
def test_no_points(device, reduce):
    features, none = (
        torch.empty(0, 5, device=device, requires_grad=True),
        torch.empty(0, device=device).long(),
    )
    v = sp.voxelize(np.empty((0, 3)), features, 0.1, none, none, reduce)
    for x in v.tensor, sp.coalesce(features, none.view(0, 4), reduce):
        assert (x.features.shape, x.coords.shape, x.batch_size) == ((0, 5), (0, 4), 1)
        assert torch.autograd.grad(x.features.sum(), features)[0].shape == (0, 5)
    assert v.inverse.shape == v.labels.shape == (0,)


def test_two_runs_give_the_same_bits_and_leave_the_points(device):
    points, features = torch.randn(50_000, 3).double().to(device), torch.randn(50_000, 4).to(device)
    before = points.clone()
    first, second = (sp.voxelize(points, features, 0.5).tensor.features for _ in range(2))
    assert torch.equal(first, second) and torch.equal(points, before)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"points": np.array([[0, 0], [1, np.nan]])}, ValueError, r"points has \[1.0, nan\] at row 1"),
        ({"points": np.array([[-np.inf, 0], [1, 0]])}, ValueError, "at row 0"),
        ({"points": np.array([[0, 0], [2.0**31, 0]])}, ValueError, "voxel_size .* int32"),
        ({"points": np.array([[-1, -1], [1, 1]]) * 2e9}, ValueError, r"2\^62"),
        ({"points": np.zeros(2)}, ValueError, "points has shape"),
        ({"points": np.zeros((2, 5))}, ValueError, "points has shape"),
        ({"points": [[0, 0], [1, 1]]}, TypeError, "points is a list"),
        ({"points": np.zeros((2, 2), complex)}, TypeError, "points is complex"),
        ({"points": torch.zeros(2, 2, device="meta")}, ValueError, "features is on .* expected meta"),
        ({"features": np.zeros((3, 1))}, ValueError, "features has shape"),
        ({"features": np.zeros((2, 1), np.uint8)}, TypeError, "features is torch.uint8"),
        ({"voxel_size": 0}, ValueError, "voxel_size"),
        ({"voxel_size": np.nan}, ValueError, "voxel_size"),
        ({"voxel_size": (1, 1, 1)}, ValueError, "voxel_size"),
        ({"voxel_size": None}, TypeError, "voxel_size"),
        ({"batch": np.array([0, -1])}, ValueError, "batch runs from -1"),
        ({"batch": np.array([0, 2**40])}, ValueError, "batch runs"),
        ({"batch": np.zeros(2)}, TypeError, "batch is float64"),
        ({"labels": np.array([1])}, ValueError, "labels has shape"),
        ({"reduce": "median"}, ValueError, "reduce"),
        ({"ignore_index": 0.5}, TypeError, "ignore_index"),
    ],
)
def test_bad_points_are_refused_and_the_next_call_works(device, change, error, message):
    good = {"points": np.eye(2), "features": torch.ones(2, 1, device=device), "voxel_size": 1}
    with pytest.raises(error, match=message):
        sp.voxelize(**good | change)
    assert sp.voxelize(**good).inverse.tolist() == [1, 0]


def test_coalesce_refuses_bad_input():
    features, coords = torch.ones(2, 1), torch.tensor([[0, 5], [0, 5]])
    with pytest.raises(ValueError, match="spatial_shape"):
        sp.coalesce(features, coords, spatial_shape=(5,))
    with pytest.raises(ValueError, match="features has shape"):
        sp.coalesce(features[:1], coords)
    with pytest.raises(TypeError, match="integers"):
        sp.coalesce(features, coords.float())


def test_inference_mode_changes_nothing(device):
    points, labels = torch.rand(300, 2, device=device), torch.randint(3, (300,), device=device)

    def parts():
        voxels = sp.voxelize(points, points, 0.2, labels=labels)
        merged = sp.coalesce(points, (points * 4).long())
        joined = sp.functional.union(merged, sp.functional.prune(merged, merged.coords[:, 1] > 1))
        return voxels.tensor.features, voxels.inverse, voxels.labels, merged.features, joined.features

    with torch.inference_mode():
        there = parts()
    assert all(map(torch.equal, there, parts()))

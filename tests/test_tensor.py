import copy
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from sites import line, random_coords, random_tensor

import sparsepool as sp


@pytest.mark.parametrize("kind", [torch.uint8, torch.int16, torch.int32, torch.int64])
def test_coords_are_copied_as_int32(device, kind):
    coords = torch.tensor([[2, 5, 1], [0, 3, 3]], dtype=kind, device=device)
    x = sp.SparseTensor(torch.ones(2, 1, device=device), coords)
    coords.zero_()
    assert x.coords.dtype == torch.int32
    assert x.coords.tolist() == [[2, 5, 1], [0, 3, 3]]
    assert (x.batch_size, x.spatial_shape) == (3, None)


def test_no_rows_make_one_empty_sample(device):
    x = sp.SparseTensor(torch.ones(0, 2, device=device), torch.ones(0, 3, device=device).int(), (2, 3))
    assert torch.equal(x.dense().cpu(), torch.zeros(1, 2, 2, 3))


@pytest.mark.parametrize(
    "coords, grid, error, message",
    [
        (
            [[0, 4], [0, 1], [0, 4]],
            {},
            ValueError,
            r"1 repeated sites, the first at rows 0 and 2: \(0, 4\).*coalesce",
        ),
        ([[0, 4]], {"spatial_shape": [4]}, ValueError, "outside spatial_shape"),
        ([[0, -1]], {"spatial_shape": [4]}, ValueError, "outside spatial_shape"),
        ([[0, 1]], {"spatial_shape": [4, 4]}, ValueError, "spatial_shape"),
        ([[2, 1]], {"batch_size": 2}, ValueError, "batch indices"),
        ([[-1, 1]], {}, ValueError, "batch indices"),
        ([[0, 1]], {"batch_size": 0}, ValueError, "batch_size"),
        ([[0, 2**31]], {}, ValueError, "must fit int32"),
        ([[0, 2**32 + 5]], {}, ValueError, "must fit int32"),
        ([[0, 0, 0, 0], [0, 2**30, 2**30, 2**30]], {}, ValueError, r"2\^62"),
        ([[0.0, 1.5]], {}, TypeError, "voxelize"),
        ([[0]], {}, ValueError, "1 to 4 axes"),
        ([[0] * 6], {}, ValueError, "1 to 4 axes"),
    ],
)
def test_bad_coords_are_refused(device, coords, grid, error, message):
    with pytest.raises(error, match=message):
        sp.SparseTensor(
            torch.ones(len(coords), 1, device=device), torch.tensor(coords, device=device), **grid
        )


def test_features_need_a_row_for_each_site():
    with pytest.raises(ValueError, match=r"\[3, channels\]"):
        sp.SparseTensor(torch.ones(4, 1), random_coords(3, (5,)))
    x = line([1, 2, 3])
    with pytest.raises(ValueError, match=r"\[3, channels\]"):
        x.with_features(torch.ones(3))
    with pytest.raises(ValueError, match=r"\[3, channels\]"):
        x.features = torch.ones(2, 1)


def test_dense_and_from_dense_undo_each_other(device):
    dense = torch.randn(3, 2, 4, 5, device=device).relu().requires_grad_()
    x = sp.SparseTensor.from_dense(dense)
    assert len(x.coords) == dense.ne(0).any(1).sum()
    assert torch.equal(x.dense(), dense)
    x.dense().sum().backward()
    assert torch.equal(dense.grad, dense.ne(0).any(1, keepdim=True).expand_as(dense).float())


def test_dense_checks_sites_that_were_taken_on_trust(device):
    with pytest.raises(ValueError, match="outside spatial_shape"):
        line([1], device, sites=[9], spatial_shape=[4], batch_size=1, check=False).dense()
    with pytest.raises(ValueError, match="needs a spatial_shape"):
        line([1], device).dense()


def test_sum_and_cat_need_equal_coords(device):
    x, y, shuffled = line([1, 2], device), line([10, 20], device), line([20, 10], device, sites=[1, 0])
    assert (x + y).features.tolist() == [[11], [22]]
    assert sp.cat([x, y, x]).features.tolist() == [[1, 10, 1], [2, 20, 2]]
    for join in (lambda: x + shuffled, lambda: sp.cat([x, shuffled])):
        with pytest.raises(ValueError, match="row for row"):
            join()
    with pytest.raises(ValueError, match="channel counts"):
        x + sp.cat([x, y])


def test_collate_stacks_samples_on_the_joined_grid(device):
    parts = [
        random_tensor(7, 2, (3, 5), device),
        random_tensor(0, 2, (1, 1), device),
        random_tensor(4, 2, (4, 2), device),
    ]
    batch = sp.collate(parts)
    assert (batch.batch_size, batch.spatial_shape) == (6, (4, 5))
    assert torch.equal(batch.dense()[:2, :, :3], parts[0].dense())
    assert torch.equal(batch.dense()[4:, :, :, :2], parts[2].dense())
    with pytest.raises(ValueError, match="must agree"):
        sp.collate([parts[0], random_tensor(1, 3, (3, 5), device)])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_hold_the_same_data(device, duplicate):
    x = random_tensor(9, 2, (4, 4), device)
    assert torch.equal(duplicate(x).dense(), x.dense())


def test_to_moves_sites_and_casts_features_alone(device):
    x = random_tensor(9, 2, (4, 4))
    moved = x.to(device, torch.float16)
    assert (moved.features.dtype, moved.coords.dtype) == (torch.float16, torch.int32)
    assert moved.coords.device.type == device.type
    assert torch.equal(moved.dense().cpu(), x.dense().half())


def through_numpy(coords):
    return coords.numpy() if coords.is_cpu else coords


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("view", [lambda coords: coords, through_numpy])
@pytest.mark.parametrize("make", [lambda x: x, lambda x: sp.functional.sum_pool(x, 1)])
def test_layers_follow_a_write_to_coords(device, mode, view, make):
    with mode():
        source = line([1, 2, 4], device)
        x = make(source)
        held, shared = view(x.coords), x.with_features(10 * x.features)
        assert sp.functional.sum_pool(x, 2).features.tolist() == [[3], [4]]
        held[:, 1:] += 11
        y = sp.functional.sum_pool(shared, 2)
        assert (y.coords.tolist(), y.features.tolist()) == ([[0, 5], [0, 6]], [[10], [60]])
        assert torch.equal(make(source).coords, source.coords)
        held[0] = held[1]
        with pytest.raises(ValueError, match="repeated sites"):
            sp.functional.sum_pool(x, 2)


def test_a_target_takes_its_tables_with_it(device):
    x, up = line([1, 2], device), sp.nn.ConvTranspose1d(1, 1, 2, 2, device=device).requires_grad_(False)
    target = line([0, 0, 0], device)
    up(x, target=target)
    ascending = weakref.ref(target._sites.sorted().coords)
    del target
    assert ascending() is None


def test_what_the_first_release_pickled_still_opens():
    x, model = torch.load(Path(__file__).with_name("pickled_format1.pt"), weights_only=False)
    assert sp.functional.unpool(x).features.tolist() == [[3], [3], [4]]
    assert list(model.state_dict())[:2] == ["0.state.weight", "0.state.bias"]
    assert model.eval()(x.features).shape == (2, 1)
    fresh = sp.nn.SyncBatchNorm.convert(torch.nn.Sequential(sp.nn.BatchNorm(1), torch.nn.BatchNorm1d(1)))
    fresh.load_state_dict(model.state_dict(), strict=True)

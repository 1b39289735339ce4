import dense
import pytest
import torch
from sites import line, random_tensor
from tolerance import assert_close

import sparsepool as sp
from sparsepool.functional import prune, union

shapes = pytest.mark.parametrize("shape", [(90,), (9, 10), (4, 5, 4), (3, 3, 3, 3)], ids=str)


@shapes
@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_prune_keeps_rows_in_order_and_passes_their_gradient(device, shape, share):
    x = random_tensor(100, 3, shape, device)
    keep = torch.rand(100, device=device) < share
    y = prune(x, keep)
    assert torch.equal(y.coords, x.coords[keep])
    assert torch.equal(y.features, x.features[keep])
    assert (y.spatial_shape, y.batch_size) == (shape, 2)
    assert torch.equal(
        *torch.autograd.grad(y.features.sum(), x.features), keep[:, None].expand(-1, 3).float()
    )


@pytest.mark.parametrize("is_sorted", [False, True])
def test_pruned_sites_are_no_longer_neighbours(device, is_sorted):
    x = random_tensor(100, 3, (9, 10), device)
    x = sp.functional.sum_pool(x, 1) if is_sorted else x
    layer = sp.nn.SubmanifoldConv2d(3, 3, 3, device=device)
    layer(x)
    keep = torch.rand(100, device=device) < 0.5
    assert_close(
        layer(prune(x, keep)).features, layer(x.with_features(x.features * keep[:, None])).features[keep]
    )


def test_the_way_back_up_survives_prune_and_union(device):
    coarse = sp.functional.sum_pool(line([1, 2, 3, 4], device), 2)
    pruned = prune(coarse, torch.tensor([False, True], device=device))
    assert sp.functional.unpool(pruned).features.flatten().tolist() == [0, 0, 7, 7]
    assert sp.functional.unpool(union(pruned, line([5], device))).features.flatten().tolist() == [5, 5, 7, 7]
    with pytest.raises(ValueError, match="no strided layer"):
        sp.functional.unpool(union(line([5], device), pruned))


@shapes
@pytest.mark.parametrize("rows", [(100, 70), (0, 9), (9, 0), (0, 0)], ids=str)
def test_union_matches_the_dense_sum(device, dtype, shape, rows):
    x, y = (random_tensor(count, 3, shape, device, dtype) for count in rows)
    z = union(x, y)
    assert z.coords.tolist() == [
        list(site) for site in sorted({*map(tuple, x.coords.tolist() + y.coords.tolist())})
    ]
    assert torch.equal(z.dense(), x.dense() + y.dense())
    grad = torch.randn_like(z.features)
    for part, actual in zip(
        (x, y), torch.autograd.grad(z.features, (x.features, y.features), grad), strict=True
    ):
        assert torch.equal(actual.cpu(), dense.gather(dense.scatter(grad.cpu(), z), part))


def test_union_takes_negative_sites_the_wider_type_and_the_larger_batch(device):
    x = line([1, 2], device, sites=[3, -(2**31)], dtype=torch.float16)
    z = union(x, line([10, 20], device, sites=[2**31 - 1, 3], batch_size=4))
    assert z.coords[:, 1].tolist() == [-(2**31), 3, 2**31 - 1]
    assert (z.features.flatten().tolist(), z.features.dtype, z.batch_size) == ([2, 21, 10], torch.float32, 4)


def corner(value):
    return sp.SparseTensor(torch.ones(1, 1), torch.tensor([[0, value, value, value]]))


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda x: prune(x, torch.ones(10)), TypeError, "keep is torch.float32"),
        (lambda x: prune(x, [True] * 10), TypeError, "keep is a list"),
        (lambda x: prune(x, torch.ones(9, dtype=torch.bool)), ValueError, r"expected \[10\]"),
        (lambda x: prune(x, torch.ones(10, dtype=torch.bool, device="meta")), ValueError, "keep is on meta"),
        (lambda x: prune(x.features, torch.ones(10, dtype=torch.bool)), TypeError, "SparseTensor"),
        (lambda x: union(x, x.features), TypeError, "y must be a SparseTensor"),
        (lambda x: union(x, x.to(torch.int32)), TypeError, "floating-point"),
        (lambda x: union(x, random_tensor(5, 2, (4, 4, 4))), ValueError, "channels"),
        (lambda x: union(x, random_tensor(5, 3, (4, 4, 5))), ValueError, "spatial_shape"),
        (lambda x: union(corner(-(2**30)), corner(2**30)), ValueError, r"2\^62"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(random_tensor(10, 3, (4, 4, 4)))

import dense
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sites import line, random_tensor
from tolerance import assert_close

import sparsepool as sp
from sparsepool.functional import interpolate


def scattered_points(count, shape, device):
    """Some lie off the grid."""
    points = torch.rand(count, len(shape)) * (torch.tensor(shape) + 3) - 1.5
    return points.to(device).requires_grad_(), torch.randint(2, (count,), device=device)


def assert_interpolation_matches(reference, x, points, batch):
    exact_inputs = features, exact_points = dense.exact(x.features), dense.exact(points)
    expected = reference(features, exact_points)
    actual = interpolate(x, points, batch)
    assert actual.dtype == x.features.dtype
    assert_close(actual, expected)
    grad = torch.randn_like(actual)
    wanted = torch.autograd.grad(expected, exact_inputs, grad.cpu().double())
    for ours, theirs in zip(torch.autograd.grad(actual, (x.features, points), grad), wanted, strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("shape", [(9, 10), (4, 5, 6)], ids=str)
def test_interpolate_matches_grid_sample(device, dtype, shape):
    x = random_tensor(100, 5, shape, device, dtype)
    points, batch = scattered_points(300, shape, device)

    def grid_sample(features, points):
        where = (2 * points / torch.tensor(shape) - 1).flip(1).expand(2, *[1] * (len(shape) - 1), -1, -1)
        both = F.grid_sample(dense.scatter(features, x), where, align_corners=False).flatten(2)
        return both[batch.cpu(), :, torch.arange(300)]

    assert_interpolation_matches(grid_sample, x, points, batch)


@pytest.mark.parametrize("shape", [(90,), (3, 3, 3, 3)], ids=str)
@pytest.mark.parametrize("rows, count", [(100, 300), (0, 5), (5, 0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_interpolate_is_a_sum_of_tents(device, dtype, shape, rows, count):
    x = random_tensor(rows, 5, shape, device, dtype)
    points, batch = scattered_points(count, shape, device)

    def tents(features, points):
        coords = x.coords.cpu()
        heights = (1 - (points[:, None] - coords[:, 1:] - 0.5).abs()).clamp(min=0).prod(2)
        return (heights * (batch.cpu()[:, None] == coords[:, 0])) @ features

    assert_interpolation_matches(tents, x, points, batch)


def test_a_sites_value_lies_at_its_centre(device):
    x = line([2, 4], device, sites=[-1, 0])
    points = np.array([[-1.5], [-1], [-0.5], [0], [0.5], [1.25], [1e30], [-1e300]])
    assert interpolate(x, points).flatten().tolist() == [0, 1, 2, 3, 4, 1, 0, 0]


def test_the_ends_of_int32_do_not_wrap(device):
    x = line([2, 4], device, sites=[-(2**31), 2**31 - 1])
    points = torch.tensor([[-(2**31)], [2**31], [2**31 + 0.5]], dtype=torch.float64, device=device)
    assert interpolate(x, points).flatten().tolist() == [1, 2, 0]
    assert interpolate(x, points[:2].float()).flatten().tolist() == [1, 2]


@pytest.mark.large
def test_two_runs_give_the_same_bits(device, dtype):
    x = random_tensor(100, 40, (4, 4, 4), device, dtype)
    points, batch = scattered_points(200_000 if device.type == "cuda" else 3_000, (4, 4, 4), device)
    grad = torch.randn(len(points), 40).to(x.features)

    def results():
        y = interpolate(x, points, batch)
        return y, *torch.autograd.grad(y, (x.features, points), grad)

    assert all(map(torch.equal, results(), results()))


def test_it_reads_a_pooled_tensor_under_autocast(device):
    x = sp.functional.avg_pool(line([1, 3, 5, 7], device, dtype=torch.bfloat16), 2)
    with torch.autocast(device.type, torch.bfloat16):
        y = interpolate(x, torch.ones(1, 1, device=device))
    assert (y.dtype, y.item()) == (torch.bfloat16, 4)


POINTS, BATCH = torch.ones(2, 3), torch.tensor([0, 1])


@pytest.mark.parametrize(
    "points, batch, error, message",
    [
        (POINTS, None, ValueError, "x has 2 samples"),
        (POINTS, BATCH + 1, ValueError, "batch runs from 1 to 2"),
        (POINTS, BATCH - 1, ValueError, "batch runs from -1 to 0"),
        (POINTS, BATCH[:1], ValueError, r"expected \[2\]"),
        (POINTS, BATCH.float(), TypeError, "integers"),
        (POINTS, BATCH.to("meta"), ValueError, "batch is on meta"),
        (POINTS[:, :2], BATCH, ValueError, r"expected \[P, 3\]"),
        (POINTS.long(), BATCH, TypeError, "floating-point"),
        (POINTS.tolist(), BATCH, TypeError, "points is a list"),
        (POINTS.to("meta"), BATCH, ValueError, "points is on meta"),
        (POINTS * torch.tensor([[1], [torch.nan]]), BATCH, ValueError, "row 1"),
        (POINTS * torch.inf, BATCH, ValueError, "row 0"),
    ],
)
def test_bad_input_is_refused(points, batch, error, message):
    with pytest.raises(error, match=message):
        interpolate(random_tensor(10, 3, (4, 4, 4)), points, batch)

import dense
import pytest
import torch
import torch.nn.functional as F
from sites import line, random_coords, random_tensor
from test_conv import CUBE, geometries
from tolerance import assert_close

import sparsepool as sp
from sparsepool.kernels import backends

POOLS = {"max": sp.functional.max_pool, "avg": sp.functional.avg_pool, "sum": sp.functional.sum_pool}
modes = pytest.mark.parametrize("mode", POOLS)


def windows(grid, size, stride, padding, dilation, fill):
    """`[B, C, *output grid, offsets]`"""
    grid = F.pad(grid, [side for pad in reversed(padding) for side in (pad, pad)], value=fill)
    for axis, (k, s, d) in enumerate(zip(size, stride, dilation, strict=True)):
        grid = grid.unfold(2 + axis, (k - 1) * d + 1, s)[..., ::d]
    return grid.flatten(-len(size))


def assert_pool_matches_dense(mode, geometry, rows, channels, device, dtype):
    assert_pool_of(random_tensor(rows, channels, geometry[0], device, dtype), mode, geometry[1:])


def assert_pool_of(x, mode, sizes):
    y, rows, dtype = POOLS[mode](x, *sizes), len(x.coords), x.features.dtype

    features = dense.exact(x.features)
    grid, active = dense.scatter(features, x), dense.scatter(torch.ones(rows, 1), x)
    counts = windows(active, *sizes, 0).sum(-1)
    if mode == "max":
        pooled = windows(grid.where(active > 0, -torch.inf), *sizes, -torch.inf).max(-1).values
    else:
        pooled = windows(grid, *sizes, 0).sum(-1) / (counts.clamp(min=1) if mode == "avg" else 1)
    assert (y.features.dtype, y.spatial_shape) == (dtype, pooled.shape[2:])
    assert y.coords.tolist() == counts[:, 0].nonzero().tolist()
    assert_values_and_gradients_match(x, y, features, dense.gather(pooled, y))
    with torch.no_grad():
        assert torch.equal(POOLS[mode](x, *sizes).features, y.features)


def assert_values_and_gradients_match(x, y, features, expected):
    grad = torch.rand(y.features.shape).to(y.features)
    assert_close(y.features, expected)
    assert_close(
        *torch.autograd.grad(y.features, x.features, grad),
        *torch.autograd.grad(expected, features, grad.cpu().double()),
    )


@modes
@geometries
def test_pool_matches_dense(device, dtype, mode, geometry):
    assert_pool_matches_dense(mode, geometry, 150, 24, device, dtype)


@modes
@pytest.mark.parametrize("channels", [1, 3, 20, 1032])
@pytest.mark.parametrize("rows", [0, 1, 129])
def test_odd_sizes_match_dense(device, mode, rows, channels):
    assert_pool_matches_dense(mode, CUBE, rows, channels, device, torch.float16)


@modes
def test_float64_matches_dense(device, mode):
    assert_pool_matches_dense(mode, CUBE, 129, 3, device, torch.float64)


@modes
def test_many_rows_match_dense(device, mode):
    assert_pool_matches_dense(
        mode, ((90, 91), (3, 3), (2, 1), (1, 1), (1, 1)), 9_000, 8, device, torch.float32
    )


def test_the_last_of_the_most_offsets_can_win(device):
    if backends.switches.portable:
        pytest.skip("the portable path takes seconds over so many offsets")
    x = line([1, 2], device, sites=[0, 32_767], spatial_shape=(32_768,))
    x.features.requires_grad_()
    y = sp.functional.max_pool(x, 32_768).features
    assert y.tolist() == [[2]]
    assert torch.autograd.grad(y, x.features)[0].tolist() == [[0], [1]]


@pytest.mark.parametrize(
    "ours, theirs", [(sp.nn.MaxPool3d(3, 2, 1), F.max_pool3d), (sp.nn.AvgPool3d(3, 2, 1), F.avg_pool3d)]
)
def test_a_full_grid_pools_as_in_torch(device, ours, theirs):
    grid = torch.randn(2, 3, 5, 6, 7, device=device)
    options = {"count_include_pad": False} if theirs is F.avg_pool3d else {}
    assert_close(ours(sp.SparseTensor.from_dense(grid)).dense(), theirs(grid, 3, 2, 1, **options))


@geometries
def test_unpool_matches_dense(device, dtype, geometry):
    shape, size, *sizes = geometry
    fine = random_tensor(150, 1, shape, device, dtype)
    x = sp.functional.sum_pool(fine, size, *sizes)
    x = x.with_features(torch.randn(len(x.coords), 12).to(device, dtype).requires_grad_())
    y = getattr(sp.nn, f"Unpool{len(shape)}d")()(x)
    assert torch.equal(y.coords, fine.coords)

    features, ones = dense.exact(x.features), torch.ones(12, 1, *size, dtype=torch.float64)
    expected = dense.conv_transpose(dense.scatter(features, x), ones, shape, *sizes, groups=12)
    assert_values_and_gradients_match(x, y, features, dense.gather(expected, y))


def test_pools_and_convolutions_undo_each_other(device):
    x = random_tensor(100, 2, (8, 8), device)
    net = sp.nn.Sequential(
        sp.nn.MaxPool2d(2),
        sp.nn.Conv2d(2, 2, 2, 2),
        sp.nn.SumPool2d(1),
        sp.nn.Unpool2d(),
        sp.nn.InverseConv2d(2, 2, 2),
    )
    assert torch.equal(net.to(device)(x).coords, x.coords)


def test_max_pool_does_not_start_from_zero(device, dtype):
    x = line([-3, -5, -2], device, dtype=dtype, spatial_shape=(4,))
    assert sp.nn.MaxPool1d(2, 2)(x).features.flatten().tolist() == [-3, -2]


def test_a_tied_maximum_sends_its_gradient_to_the_first_offset(device, dtype):
    x = line([4, 4, 1, -torch.inf, -torch.inf], device, sites=[2, 1, 0, 5, 4], dtype=dtype)
    x.features.requires_grad_()
    y = sp.functional.max_pool(x, 3).features
    assert y.flatten().tolist() == [4, -torch.inf]
    assert torch.autograd.grad(y.sum(), x.features)[0].flatten().tolist() == [0, 1, 0, 0, 1]


@modes
def test_nan_reaches_its_own_window_alone(device, dtype, mode):
    y = POOLS[mode](line([1, torch.nan, torch.nan, 1, 2, 2], device, dtype=dtype), 2)
    assert y.features.isnan().flatten().tolist() == [True, True, False]


@modes
def test_a_grid_past_32_bits_of_cells_does_not_overflow(device, mode):
    coords = torch.tensor([[31, 65535, 65535]], device=device)
    y = POOLS[mode](sp.SparseTensor(torch.tensor([[7.0]], device=device), coords, (65536, 65536), 32), 2)
    assert (y.coords.tolist(), y.features.tolist()) == ([[31, 32767, 32767]], [[7]])


@modes
def test_a_grid_without_edges_loses_no_site(device, mode):
    y = POOLS[mode](line([5, 6], device, sites=[2, -1]), 2)
    assert (y.coords.tolist(), y.features.tolist()) == ([[0, -1], [0, 1]], [[6], [5]])


@modes
def test_a_size_one_window_keeps_its_stride(device, mode):
    assert POOLS[mode](line([1, 2, 3, 4], device), 1, 2).features.tolist() == [[1], [3]]


def test_half_precision_sums_do_not_overflow_on_the_way(device):
    x = line([60_000, 60_000], device, dtype=torch.float16)
    assert sp.functional.avg_pool(x, 2).features.item() == 60_000


@modes
def test_repeated_sites_taken_on_trust_do_no_harm(device, mode):
    features = torch.ones(600, 8, device=device, requires_grad=True)
    coords = random_coords(3, (2, 2, 2)).repeat(200, 1).to(device)
    y = sp.functional.unpool(
        POOLS[mode](sp.SparseTensor(features, coords, (1, 1, 1), 1, check=False), 3, 2, 1)
    )
    assert y.features.isfinite().all()
    assert torch.autograd.grad(y.features.sum(), features)[0].isfinite().all()


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda x: sp.nn.MaxPool2d(2)(x), ValueError, "x has 3 axes; expected 2"),
        (lambda x: sp.nn.Unpool2d()(sp.nn.MaxPool3d(2)(x)), ValueError, "x has 3 axes; expected 2"),
        (lambda x: sp.nn.MaxPool3d(2)(x.features), TypeError, "SparseTensor"),
        (lambda x: sp.functional.unpool(x.features), TypeError, "SparseTensor"),
        (lambda x: sp.functional.sum_pool(x.to(torch.int32), 2), TypeError, "floating-point"),
        (lambda x: sp.nn.AvgPool3d(5)(x), ValueError, "output grid"),
        (lambda x: sp.nn.AvgPool3d(2, stride=0), ValueError, "stride"),
        (lambda x: sp.nn.AvgPool3d(2, padding=-1), ValueError, "padding"),
        (lambda x: sp.nn.SumPool3d(101), ValueError, "offsets"),
        (lambda x: sp.functional.max_pool(x, (2, 2)), ValueError, "kernel_size"),
        (lambda x: sp.functional.max_pool(x, 1.5), TypeError, "kernel_size"),
        (lambda x: sp.nn.Unpool3d()(x), ValueError, "no strided layer"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(random_tensor(10, 3, (4, 4, 4)))


@pytest.mark.parametrize("size", [7.0, (7, 7, 7.0), True])
def test_a_size_of_the_wrong_type_is_refused_though_its_equal_has_been_used(size):
    x = sp.SparseTensor(torch.ones(1, 1), torch.zeros(1, 4, dtype=torch.int32))
    for right in 7, 1:
        sp.nn.MaxPool3d(right)(x), sp.nn.Conv3d(1, 1, right, right)(x)
    for wrong in (
        sp.nn.MaxPool3d,
        lambda size: sp.functional.max_pool(x, size),
        lambda size: sp.nn.Conv3d(1, 1, size),
    ):
        with pytest.raises(TypeError, match="kernel_size"):
            wrong(size)

import dense
import pytest
import torch
import torch.nn.functional as F
from marks import WHERE
from sites import line, random_coords, random_tensor
from test_conv import CUBE, assert_matches_dense, geometries, kinds
from tolerance import assert_close

import sparsepool as sp
from sparsepool.kernels import conv as conv_kernels


def submanifold(shape, size):
    return shape, (size,) * len(shape), None, None, (1,) * len(shape)


@kinds
@geometries
def test_depthwise_matches_dense(device, kind, geometry):
    assert_matches_dense(kind, geometry, 150, 12, 12, device, torch.float32, groups=12)


@pytest.mark.parametrize("channels", [3, 20, 35, 96, 264])
@pytest.mark.parametrize("rows", [0, 1, 129])
def test_odd_depthwise_sizes_match_dense(device, dtype, rows, channels):
    assert_matches_dense(
        "submanifold", submanifold((9, 10), 3), rows, channels, channels, device, dtype, channels
    )


@pytest.mark.parametrize("size", [1, 2, 7])
def test_depthwise_kernel_sizes_match_dense(device, dtype, size):
    assert_matches_dense("submanifold", submanifold((9, 8, 7), size), 300, 8, 8, device, dtype, groups=8)


def test_a_depthwise_kernel_too_large_to_list_at_once_matches_dense(device):
    assert_matches_dense(
        "submanifold", submanifold((3_000,), 4_001), 20, 2, 2, device, torch.float32, groups=2
    )


def test_many_depthwise_rows_match_dense(device):
    assert_matches_dense(
        "submanifold", submanifold((90, 91), 3), 9_000, 8, 8, device, torch.float32, groups=8
    )


def test_a_depthwise_weight_too_large_for_a_sum_of_each_piece_matches_dense(device):
    """The sites lie so far apart that they meet five offsets alone."""
    rows, channels, gap = 2_100, 1_024, 1_024
    features = torch.randn(rows, channels)
    coords = F.pad(gap * torch.arange(rows)[:, None], (1, 0))
    weight = torch.ones(channels, 4 * gap + 1, 1, device=device, requires_grad=True)
    x = sp.SparseTensor(features, coords).to(device)
    y = sp.functional.submanifold_conv(x, weight, groups=channels)

    exact, column = dense.exact(weight), features.T.double()
    expected = F.conv1d(column, exact[:, ::gap].mT, padding=2, groups=channels)
    assert_close(
        torch.autograd.grad(y.features, weight, x.features)[0],
        torch.autograd.grad(expected, exact, column)[0],
    )


@pytest.mark.parametrize("groups", [3, 6])
def test_float64_matches_dense(device, groups):
    assert_matches_dense("strided", CUBE, 129, 6, 6, device, torch.float64, groups)


@pytest.mark.parametrize("kind", ["submanifold", "inverse"])
@pytest.mark.parametrize(
    "groups, inputs, outputs", [(5, 1, 3), (5, 3, 1), (67, 2, 2), (13, 4, 12), (2, 136, 8)], ids=str
)
def test_groups_of_any_width_match_dense(device, dtype, kind, groups, inputs, outputs):
    geometry = ((9, 10), (3, 3), (2, 2), (1, 1), (1, 1))
    assert_matches_dense(kind, geometry, 100, groups * inputs, groups * outputs, device, dtype, groups)


@pytest.mark.parametrize("device", WHERE)
def test_many_groups_take_few_launches(monkeypatch, device):
    calls, dense = [], conv_kernels.dense
    monkeypatch.setattr(conv_kernels, "dense", lambda *args: calls.append(None) or dense(*args))
    sp.nn.SubmanifoldConv1d(256, 256, 3, groups=128, device=device)(random_tensor(9, 256, (9,), device))
    assert 1 <= len(calls) <= 8


def results(x, weight, grad):
    y = sp.functional.submanifold_conv(x, weight, groups=x.features.shape[1]).features
    return y, *torch.autograd.grad(y, (x.features, weight), grad)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("size", [3, 7])
def test_a_large_depthwise_layer_is_right_and_reproducible(dtype, size):
    x = random_tensor(150_000, 96, (70, 70, 70), "cuda", dtype)
    weight = torch.randn(96, size, size, size, 1, device="cuda", dtype=dtype, requires_grad=True)
    grad = torch.randn_like(x.features)
    expected = results(x.to(torch.float64), weight.double(), grad.double())
    for first, second, wanted in zip(
        results(x, weight, grad), results(x, weight, grad), expected, strict=True
    ):
        assert_close(first, wanted)
        assert torch.equal(first, second)


def test_depthwise_takes_strided_and_unaligned_views(device, dtype):
    x = random_tensor(129, 33, (6, 7, 8), device, dtype)
    weight = torch.randn(1, 3, 3, 3, 16).to(device, dtype).transpose(0, -1).requires_grad_()
    grad = torch.randn(16, 129).to(device, dtype).T
    for features in x.features[:, 1::2], x.features.flatten()[1 : 1 + 129 * 16].view(129, 16):
        copies = x.with_features(features.clone()), weight.contiguous(), grad.contiguous()
        for actual, wanted in zip(
            results(x.with_features(features), weight, grad), results(*copies), strict=True
        ):
            assert_close(actual, wanted)


def test_depthwise_keeps_nan_in_its_channel_and_window(device, dtype):
    x = line([[torch.nan, 1], [1, 1], [1, 1]], device, dtype=dtype)
    y = sp.nn.SubmanifoldConv1d(2, 2, 3, groups=2, device=device, dtype=dtype)(x)
    assert y.features.isnan().tolist() == [[True, False], [True, False], [False, False]]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("groups", [2, 4])
def test_autocast_computes_in_its_type_in_either_mode(device, groups, training):
    layer = sp.nn.SubmanifoldConv1d(4, 4, 3, groups=groups, bias=False, device=device).train(training)
    torch.nn.init.constant_(layer.weight, groups / 4)
    with torch.autocast(device.type, torch.float16), torch.set_grad_enabled(training):
        y = layer(line([[1] * 4, [2] * 4, [3] * 4], device)).features
    assert (y.dtype, y.T.tolist()) == (torch.float16, [[3, 6, 5]] * 4)
    if training:
        y.sum().backward()
        assert (layer.weight.grad.dtype, layer.weight.grad[3, :, 0].tolist()) == (torch.float32, [3, 6, 5])


def test_repeated_sites_taken_on_trust_do_no_harm(device):
    coords = random_coords(3, (2, 2, 2)).repeat(200, 1).to(device)
    x = sp.SparseTensor(
        torch.ones(600, 8, device=device, requires_grad=True), coords, (1, 1, 1), 1, check=False
    )
    weight = torch.ones(8, 3, 3, 3, 1, device=device, requires_grad=True)
    assert all(result.isfinite().all() for result in results(x, weight, torch.ones_like(x.features)))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("groups", [2, 67])
def test_a_nan_or_an_infinity_stays_in_its_group(device, dtype, groups, poison):
    x = random_tensor(200, 4 * groups, (12, 12), device, dtype)
    weight = torch.randn(2 * groups, 3, 3, 4).to(device, dtype).requires_grad_()
    bias, grad = torch.randn(2 * groups).to(device, dtype), torch.randn(200, 2 * groups).to(device, dtype)
    x.features.detach()[7, 5] = grad[9, 1] = poison
    y = sp.functional.submanifold_conv(x, weight, bias, groups=groups).features
    rows = x.features.detach().double().requires_grad_()
    parts = zip(
        rows.chunk(groups, 1), weight.double().chunk(groups), bias.double().chunk(groups), strict=True
    )
    apart = [
        sp.functional.submanifold_conv(x.with_features(part), *others).features for part, *others in parts
    ]
    expected = torch.cat(apart, 1)
    grads = torch.autograd.grad(y, x.features, grad)[0], torch.autograd.grad(expected, rows, grad.double())[0]
    for ours, theirs in (y, expected), grads:
        assert torch.equal(ours.isnan(), theirs.isnan())
        assert_close(ours.where(~ours.isnan(), 0), theirs.where(~theirs.isnan(), 0))

"""The tiles and the float32 products that other cards get, run on the card at hand."""

import pytest
import torch
from sites import random_tensor
from tolerance import assert_close

import sparsepool as sp
from sparsepool.kernels import backends

pytestmark = pytest.mark.gpu

PLAIN_FLOAT32 = 86  # a card that multiplies so
split_tf32 = pytest.mark.parametrize("splitting", [80, 90], ids=["mma", "wgmma"])


def layer_inputs(rows, in_channels, out_channels, dtype, side=8):
    x = random_tensor(rows, in_channels, (side,) * 3, "cuda", dtype)
    weight = torch.randn(out_channels, 3, 3, 3, in_channels, device="cuda", dtype=dtype)
    grad = torch.randn(rows, out_channels, device="cuda", dtype=dtype)
    return x.coords, x.features.detach(), weight, grad


def results(coords, features, weight, grad):
    """The output, the input gradient and the weight gradient."""
    inputs = features.clone().requires_grad_(), weight.clone().requires_grad_()
    y = sp.functional.submanifold_conv(sp.SparseTensor(inputs[0], coords), inputs[1]).features
    return y.detach(), *torch.autograd.grad(y, inputs, grad)


def exact_results(coords, *tensors):
    return results(coords, *(tensor.double() for tensor in tensors))


@pytest.mark.parametrize("channels", [(6, 20), (32, 32), (64, 64), (96, 96), (48, 96), (128, 136)], ids=str)
@pytest.mark.parametrize("capability", [75, 80, 86, 90])
def test_each_cards_large_tiles_match_float64(dtype, capability, channels):
    inputs = layer_inputs(700, *channels, dtype)
    with backends.switched(capability=capability, multiprocessors=1):
        for actual, expected in zip(results(*inputs), exact_results(*inputs), strict=True):
            assert_close(actual, expected)


@pytest.mark.parametrize("multiprocessors", [5, 9, 13, 22, 132])
@pytest.mark.parametrize("channels", [(64, 64), (96, 72), (128, 256)], ids=str)
def test_blocks_that_share_a_tile_match_float64_with_the_same_bits_each_time(
    dtype, channels, multiprocessors
):
    inputs = layer_inputs(330, *channels, dtype)
    with backends.switched(multiprocessors=multiprocessors):
        for actual, again, expected in zip(
            results(*inputs), results(*inputs), exact_results(*inputs), strict=True
        ):
            assert_close(actual, expected)
            assert torch.equal(actual, again)


@pytest.mark.parametrize("capability", [0, 75, 86])
def test_tiles_without_any_neighbour_get_the_bias(dtype, capability):
    def on(sites):
        coords = torch.nn.functional.pad(sites[:, None], (1, 0)).cuda()
        return sp.SparseTensor(torch.randn(len(coords), 32).to("cuda", dtype), coords)

    x, target = on(torch.arange(500, 520)), on(torch.arange(2000))
    up = sp.nn.ConvTranspose1d(32, 32, 2, 2, device="cuda", dtype=dtype)
    with backends.switched(capability=capability, multiprocessors=1):
        actual = up(x, target=target).features
    assert_close(actual, up.double()(x.to(torch.float64), target=target.to(torch.float64)).features)


@pytest.mark.large
@pytest.mark.parametrize("channels", [(6, 32), (32, 32), (96, 96), (256, 256)], ids=str)
@split_tf32
def test_split_tf32_is_as_exact_as_plain_float32(splitting, channels):
    inputs = layer_inputs(20_000, *channels, torch.float32, side=28)
    exact = exact_results(*inputs)

    def errors(capability):
        with backends.switched(capability=capability):
            return [
                (ours - wanted).norm().item() for ours, wanted in zip(results(*inputs), exact, strict=True)
            ]

    for split, plain in zip(errors(splitting), errors(PLAIN_FLOAT32), strict=True):
        assert split <= plain


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan, torch.finfo(torch.float32).max], ids=str)
@pytest.mark.parametrize("in_channels", [6, 32])
@pytest.mark.parametrize("poisoned", ["features", "grad"])
@split_tf32
def test_split_tf32_keeps_what_is_not_finite(splitting, poisoned, in_channels, value):
    coords, features, weight, grad = layer_inputs(300, in_channels, 32, torch.float32)
    features, weight, grad = features / 8, weight / 8, grad / 8
    weight[::2] = 0.5  # TF32 holds it whole, so its small part is 0.
    {"features": features, "grad": grad}[poisoned][7, 3] = value
    with backends.switched(capability=splitting):
        actual = results(coords, features, weight, grad)
    for ours, exact in zip(actual, exact_results(coords, features, weight, grad), strict=True):
        torch.testing.assert_close(ours.double(), exact, rtol=2e-3, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize(
    "channels", [(32, 32), (48, 64), (64, 64), (48, 96), (96, 96), (48, 128), (128, 128)], ids=str
)
@pytest.mark.parametrize("capability", [80, 86, 90])
def test_each_cards_large_tiles_of_tf32_have_the_precision_of_float16(allow_tf32, capability, channels):
    allow_tf32(True)
    inputs = layer_inputs(700, *channels, torch.float32)
    with backends.switched(capability=capability, multiprocessors=1):
        for actual, expected in zip(results(*inputs), exact_results(*inputs), strict=True):
            assert_close(actual, expected, torch.float16)


def test_tf32_rounds_to_nearest(allow_tf32):
    """Cut short, each factor would lose 2^-12 of itself on average, and so would a sum of one sign."""
    allow_tf32(True)
    coords, *tensors = layer_inputs(700, 64, 64, torch.float32)
    inputs = coords, *(tensor.abs() for tensor in tensors)
    for wgmma in True, False:
        with backends.switched(wgmma=wgmma):
            for ours, exact in zip(results(*inputs), exact_results(*inputs), strict=True):
                assert abs(ours.double().sum() / exact.sum() - 1) < 5e-5

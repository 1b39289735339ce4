"""Rows that share a site, against the definition written out row by row."""

import copy
import itertools

import pytest
import torch
from dense import exact
from spconv_cases import filled, line, random_indices, unit, values
from tolerance import assert_close

from sparsepool.compat import spconv

SHAPE = [6, 7, 8]


def meetings(fine, coarse, size, stride, padding, dilation):
    """bool `[offsets, coarse rows, fine rows]`"""
    fine, coarse = fine.cpu(), coarse.cpu()
    offsets = torch.tensor(list(itertools.product([0], *map(range, size))))
    stride, padding, dilation = (torch.tensor([a, *b]) for a, b in [(1, stride), (0, padding), (0, dilation)])
    return ((coarse * stride - padding + offsets[:, None] * dilation)[:, :, None] == fine).all(-1)


def convolved(layer, links, features, weight, bias):
    gathered = (links.double() @ features).unflatten(-1, (layer.groups, -1))
    matrices = weight.flatten(1, -2).unflatten(0, (layer.groups, -1))
    return torch.einsum("krgi,goki->rgo", gathered, matrices).flatten(1) + bias


def assert_follows(layer, x, links):
    """`layer` sums over `links`, with and without autograd, and has the exact gradients."""
    inputs = (x.features, layer.weight, layer.bias)
    exact_inputs = [exact(tensor) for tensor in inputs]
    out, expected = layer(x).features, convolved(layer, links, *exact_inputs)
    assert_close(out, expected)
    with torch.no_grad():
        assert_close(layer(x).features, expected)
    grad = torch.randn_like(out)
    expected_grads = torch.autograd.grad(expected, exact_inputs, grad.cpu().double())
    for actual, wanted in zip(torch.autograd.grad(out, inputs, grad), expected_grads, strict=True):
        assert_close(actual, wanted)
    frozen = layer(x.replace_feature(x.features.detach())).features
    assert_close(torch.autograd.grad(frozen, layer.weight, grad)[0], expected_grads[1])


def mixed_scans(channels, device, dtype=torch.float32):
    indices = random_indices(260, SHAPE, repeats=60).to(device)
    features = torch.randn(len(indices), channels).to(device, dtype).requires_grad_()
    return spconv.SparseConvTensor(features, indices, SHAPE, 2)


def test_submanifold_takes_the_row_itself_and_the_first_of_its_neighbours(device):
    layer = filled(spconv.SubMConv1d(1, 1, 3), [1, 10, 100], device)
    assert values(layer(line([1, 2, 3, 4, 5], [0, 1, 1, 2, 0], device=device))) == [210, 421, 431, 42, 250]


@pytest.mark.parametrize(
    ("size", "dilation", "channels", "groups"),
    [
        (3, 1, (32, 24), 1),
        (5, 1, (6, 16), 1),
        ((3, 1, 5), (2, 1, 1), (5, 3), 1),
        (3, 1, (8, 12), 4),
        (3, 1, (8, 8), 8),
    ],
)
def test_submanifold(device, dtype, size, dilation, channels, groups):
    x = mixed_scans(channels[0], device, dtype)
    layer = spconv.SubMConv3d(*channels, size, dilation=dilation, groups=groups).to(device, dtype)
    padding = [k // 2 * d for k, d in zip(layer.kernel_size, layer.dilation, strict=True)]
    links = meetings(x.indices, x.indices, layer.kernel_size, layer.stride, padding, layer.dilation)
    links &= links.cumsum(-1) == 1
    links[len(links) // 2] = torch.eye(len(x.indices))
    assert_follows(layer, x, links)


@pytest.mark.parametrize("window", [(2, 2, 0), (3, 2, 1)])
def test_strided_layers_take_the_first_row_and_inverse_ones_restore_them_all(device, dtype, window):
    x = mixed_scans(8, device, dtype)
    down = spconv.SparseConv3d(8, 16, *window, indice_key="a").to(device, dtype)
    up = spconv.SparseInverseConv3d(16, 8, window[0], "a").to(device, dtype)
    y = down(x)
    links = meetings(x.indices, y.indices, down.kernel_size, down.stride, down.padding, down.dilation)
    assert_follows(down, x, links & (links.cumsum(-1) == 1))
    assert_follows(up, y.replace_feature(y.features.detach().requires_grad_()), links.mT)
    assert up(y).indices is x.indices


def test_transposed_layers_take_the_first_row(device, dtype):
    x, layer = mixed_scans(8, device, dtype), spconv.SparseConvTranspose3d(8, 4, 2, 2).to(device, dtype)
    links = meetings(
        layer(x).indices, x.indices, layer.kernel_size, layer.stride, layer.padding, layer.dilation
    )
    assert_follows(layer, x, links.mT & (links.mT.cumsum(-1) == 1))


@pytest.mark.parametrize("kind", [spconv.SparseAvgPool3d, spconv.SparseMaxPool3d])
@pytest.mark.parametrize("repeats", [0, 60])
def test_pools_count_every_row(device, kind, repeats):
    indices = random_indices(200, SHAPE, repeats).to(device)
    features = torch.randn(len(indices), 5, device=device, requires_grad=True)
    layer, rows = kind(3, 2, 1), exact(features)
    y = layer(spconv.SparseConvTensor(features, indices, SHAPE, 2))
    window = meetings(indices, y.indices, layer.kernel_size, layer.stride, layer.padding, layer.dilation).any(
        0
    )
    members = window[..., None] * rows
    expected = members.amax(1) if kind is spconv.SparseMaxPool3d else members.sum(1) / window.sum(1)[:, None]
    assert_close(y.features, expected)
    grad = torch.randn_like(y.features)
    assert_close(
        *torch.autograd.grad(y.features, features, grad),
        *torch.autograd.grad(expected, rows, grad.cpu().double()),
    )


def small_unet():
    return spconv.SparseSequential(
        unit(spconv, spconv.SubMConv3d(8, 16, 3, bias=False, indice_key="same")),
        unit(spconv, spconv.SparseConv3d(16, 16, 2, 2, bias=False, indice_key="down")),
        unit(spconv, spconv.SparseInverseConv3d(16, 16, 2, "down", bias=False)),
        unit(spconv, spconv.SubMConv3d(16, 8, 3, bias=False, indice_key="same")),
        unit(spconv, spconv.SubMConv3d(8, 8, 1, bias=False)),
    )


@pytest.mark.parametrize("training", [True, False])
def test_fused_norms_see_every_row(device, training):
    network = small_unet().train(training)
    unfused, x = copy.deepcopy(network).double(), mixed_scans(8, device)
    for module in unfused.modules():
        module.register_forward_hook(lambda *_: None)
    rows = exact(x.features)
    expected = unfused(spconv.SparseConvTensor(rows, x.indices.cpu(), SHAPE, 2)).features
    out = network.to(device)(x).features
    assert_close(out, expected)
    for actual, wanted in zip(network.buffers(), unfused.buffers(), strict=True):
        assert_close(actual, wanted, torch.float32)
    grad = torch.randn_like(out)
    grads = torch.autograd.grad(out, [x.features, *network.parameters()], grad)
    expected_grads = torch.autograd.grad(expected, [rows, *unfused.parameters()], grad.cpu().double())
    for actual, wanted in zip(grads, expected_grads, strict=True):
        assert_close(actual, wanted)
    with torch.no_grad():
        assert_close(network(x).features, expected)


def test_tables_from_inference_mode_serve_in_training(device):
    network, x = small_unet().to(device).eval(), mixed_scans(8, device)
    fresh = spconv.SparseConvTensor(x.features, x.indices, SHAPE, 2)
    with torch.inference_mode():
        network(x)
    grads = [torch.autograd.grad(network(y).features.sum(), x.features)[0] for y in (x, fresh)]
    assert torch.equal(*grads)


def test_many_tiles_of_repeated_rows(device):
    shape = [30, 30, 12]
    indices = random_indices(6000, shape, repeats=120)
    layer, features = spconv.SubMConv3d(32, 32, 3), torch.randn(len(indices), 32)
    grad, results = torch.randn_like(features), []
    for where in ("cpu", torch.float64), (device, torch.float32):
        rows = features.to(*where).requires_grad_()
        out = layer.to(*where)(spconv.SparseConvTensor(rows, indices.to(where[0]), shape, 2)).features
        results.append([out, *torch.autograd.grad(out, [rows, layer.weight], grad.to(*where))])
    for expected, actual in zip(*results, strict=True):
        assert_close(actual, expected)

"""Inputs and networks for any library with spconv's interface, and ways to compare what comes out."""

import random

import torch
from sites import random_coords
from tolerance import assert_close
from torch import nn

from sparsepool.compat import spconv


def line(values, sites=None, cells=8, device="cpu", dtype=torch.float32):
    """One sample along one axis, on the sites 0, 1, 2, ... unless others are given."""
    features = torch.tensor(values, device=device, dtype=dtype).reshape(len(values), -1)
    indices = torch.tensor([[0, site] for site in sites or range(len(values))], device=device).int()
    return spconv.SparseConvTensor(features, indices, cells and [cells], 1)


def filled(layer, weights=1, device="cpu"):
    """`layer` with these weights, in the order of their memory, and a bias of 0."""
    weights = torch.tensor(weights, dtype=torch.float32).flatten()
    layer.weight.data.view(-1).copy_(weights)
    if layer.bias is not None:
        layer.bias.data.zero_()
    return layer.to(device)


def values(x):
    return x.features.flatten().tolist()


def random_indices(rows, shape, repeats=0, batch_size=2):
    """Shuffled sites. The repeats are drawn from a few, so that some have three rows or more."""
    indices = random_coords(rows, shape, batch_size)
    indices = torch.cat([indices, indices[torch.randint(repeats + 1, (repeats,))]])
    return indices[torch.randperm(len(indices))]


def in_site_order(x):
    """The indices and features, by site. Rows on one site keep their order."""
    indices = x.indices.tolist()
    order = sorted(range(len(indices)), key=indices.__getitem__)
    return [indices[row] for row in order], x.features[order]


def assert_same_tensor(actual, expected, dtype=None):
    assert (actual.spatial_shape, actual.batch_size) == (expected.spatial_shape, expected.batch_size)
    (sites, features), (expected_sites, expected_features) = in_site_order(actual), in_site_order(expected)
    assert sites == expected_sites
    assert_close(features, expected_features, dtype)


def unit(lib, conv):
    norm = nn.BatchNorm1d(conv.out_channels, eps=1e-3, momentum=0.01)
    for tensor in norm.weight, norm.bias, norm.running_mean, norm.running_var:
        tensor.data.uniform_(0.5, 1)
    return lib.SparseSequential(conv, norm, nn.ReLU(inplace=True))


def detection_backbone(lib):
    """SECOND's middle layers, from a grid 41 cells high to a dense one 2 high."""
    layers = [lib.SubMConv3d(4, 16, 3, padding=1, bias=False, indice_key="same0")]
    for level, (wide, wider, padding) in enumerate([(16, 32, 1), (32, 64, 1), (64, 64, (0, 1, 1))], 1):
        layers.append(lib.SparseConv3d(wide, wider, 3, 2, padding, bias=False, indice_key=f"down{level}"))
        layers += [lib.SubMConv3d(wider, wider, 3, bias=False, indice_key=f"same{level}") for _ in range(2)]
    layers.append(lib.SparseConv3d(64, 128, (3, 1, 1), (2, 1, 1), bias=False, indice_key="flatten"))
    return lib.SparseSequential(*(unit(lib, layer) for layer in layers), lib.ToDense())


def random_chain(lib, seed):
    """A random network from 3 channels, and a grid for it. Each of its inverse layers has a step to undo."""
    rng = random.Random(seed)
    dims = 1 + seed % 4
    start = shape = [
        rng.randint(*{1: (300, 400), 2: (18, 24), 3: (8, 10), 4: (5, 6)}[dims]) for _ in range(dims)
    ]
    layers, steps, channels = [], [], 3

    def sizes(*choices):
        return [rng.choice(choices) for _ in range(dims)]

    while len(layers) < 6:
        kind = rng.choice(
            ["SubMConv", "SparseConv", "SparseConvTranspose", "SparseMaxPool", "inverse", "inverse"]
        )
        key, out, bias = f"key{len(layers)}", rng.choice([2, 5, 8, 16]), rng.random() < 0.5
        size = [1] * dims if rng.random() < 0.2 else sizes(1, 3, 3) if kind == "SubMConv" else sizes(1, 2, 3)
        stride, dilation = sizes(1, 2, 2), sizes(1, 1, 1, 3)
        padding = [rng.randrange(k) for k in size]
        if kind == "inverse":
            if not steps:
                continue
            size, key, shape = steps.pop()
            layer = getattr(lib, f"SparseInverseConv{dims}d")(channels, out, size, key, bias=bias)
        else:
            window = (size, stride, padding, dilation)
            axes = list(zip(shape, *window, strict=True))
            after = {
                "SubMConv": shape,
                "SparseConvTranspose": [(n - 1) * s - 2 * p + k for n, k, s, p, _ in axes],
            }.get(kind, [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes])
            # Too small a grid may hold no sites, and too large a one is slow.
            if min(after) < 3 or torch.tensor(after).prod() > 8000:
                continue
            if kind == "SparseMaxPool":
                layer, out = getattr(lib, f"{kind}{dims}d")(*window, indice_key=key), channels
            else:
                layer = getattr(lib, f"{kind}{dims}d")(channels, out, *window, bias=bias, indice_key=key)
            if kind != "SubMConv":
                steps = [*steps, (size, key, shape)] if max(size) > 1 else []
            shape = after
        layers.append(layer)
        channels = out
    return lib.SparseSequential(*layers), start

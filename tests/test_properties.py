"""Facts that hold for any geometry, channels, type and pattern of sites. The examples are seeded."""

import dense
import numpy as np
import pytest
import torch
from test_conv import KINDS, layer_and_dense_twin
from test_pooling import POOLS, assert_pool_of
from tolerance import assert_close

import sparsepool as sp

hypothesis = pytest.importorskip("hypothesis")
st, given = hypothesis.strategies, hypothesis.given
seeded = hypothesis.settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)

DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.float64])
# From the cells [N, 1 + D] of a grid, to which of them are active.
PATTERNS = {
    "half": lambda cells: torch.rand(len(cells)) < 0.5,
    "few": lambda cells: torch.rand(len(cells)) < 0.08,
    "all": lambda cells: cells[:, 0] >= 0,
    "none": lambda cells: cells[:, 0] < 0,
    "chessboard": lambda cells: cells.sum(1) % 2 == 0,
    "plane": lambda cells: cells[:, -1] == 0,
    "edges": lambda cells: ((cells == 0) | (cells == cells.amax(0)))[:, 1:].any(1),
    "last sample": lambda cells: cells[:, 0] == cells[-1, 0],
}


@st.composite
def geometries(draw):
    """grid, kernel_size, stride, padding, dilation"""
    dims = draw(st.integers(1, 4))
    most_size, most_spare = [(9, 90), (5, 12), (3, 5), (2, 2)][dims - 1]
    axes = []
    for _ in range(dims):
        size, stride = draw(st.integers(1, most_size)), draw(st.integers(1, 3))
        padding, dilation = draw(st.integers(0, 2)), draw(st.integers(1, 2))
        cells = max((size - 1) * dilation + 1 - 2 * padding, 1) + draw(st.integers(0, most_spare))
        axes.append((cells, size, stride, padding, dilation))
    return tuple(zip(*axes, strict=True))


def small_integers(*shape, like):
    """Their sums are exact, so a tolerance need not allow for cancelling. They also tie often."""
    return torch.randint(-3, 4, shape).to(like).requires_grad_()


def draw_tensor(data, shape, channels, device):
    torch.manual_seed(data.draw(st.integers(0, 999), label="seed"))
    batch_size = data.draw(st.integers(1, 3), label="batch_size")
    cells = torch.ones(batch_size, *shape).nonzero()
    coords = cells[PATTERNS[data.draw(st.sampled_from(list(PATTERNS)), label="pattern")](cells)]
    like = torch.empty(0, device=device, dtype=data.draw(DTYPES, label="dtype"))
    features = small_integers(len(coords), channels, like=like)
    return sp.SparseTensor(features, coords[torch.randperm(len(coords))].to(device), shape, batch_size)


@seeded
@given(geometries(), st.sampled_from(KINDS), st.sampled_from([1, 2, 8]), st.data())
def test_any_convolution_matches_dense(device, geometry, kind, groups, data):
    hypothesis.assume(kind != "inverse" or max(geometry[2]) > 1)
    widths = st.integers(1, 40) if groups == 1 else st.integers(1, 3)
    inputs, outputs = data.draw(st.tuples(widths, widths), label="a group's channels")
    x = draw_tensor(data, geometry[0], groups * inputs, device)
    x, layer, twin = layer_and_dense_twin(kind, x, geometry, groups)
    x = x.with_features(small_integers(*x.features.shape, like=x.features))
    weight = small_integers(groups * outputs, *geometry[1], inputs, like=x.features)
    bias = small_integers(groups * outputs, like=x.features)
    y = layer(x, weight, bias)
    grad = small_integers(*y.features.shape, like=x.features)

    features, exact_weight, exact_bias = exact = [dense.exact(part) for part in (x.features, weight, bias)]
    grid = twin(dense.scatter(features, x), exact_weight.movedim(-1, 1))
    expected = dense.gather(grid, y) + exact_bias
    assert_close(y.features, expected)
    actual_grads = torch.autograd.grad(y.features, (x.features, weight, bias), grad)
    for actual, wanted in zip(
        actual_grads, torch.autograd.grad(expected, exact, dense.exact(grad)), strict=True
    ):
        assert_close(actual, wanted)
    if kind in ("strided", "transposed"):
        reached = twin(
            dense.scatter(torch.ones_like(features), x), torch.ones_like(exact_weight).movedim(-1, 1)
        )
        assert y.coords.tolist() == reached[:, 0].nonzero().tolist()


@seeded
@given(geometries(), st.sampled_from(list(POOLS)), st.integers(1, 40), st.data())
def test_any_pool_matches_dense(device, geometry, mode, channels, data):
    assert_pool_of(draw_tensor(data, geometry[0], channels, device), mode, geometry[1:])


@seeded
@given(geometries(), st.sampled_from([None, 0, -7, 2**31 - 200]), st.data())
def test_numpy_and_the_kernels_build_equal_tables(device, geometry, shift, data):
    """A `shift` of None keeps the grid's edges."""
    shape, size, stride, padding, dilation = geometry
    coords = draw_tensor(data, shape, 1, device).coords.clone()
    coords[:, 1:] += shift or 0

    def tables(coords):
        strided = sp.rules.convolution(
            coords, size, stride, padding, dilation, shape if shift is None else None
        )
        same = sp.rules.submanifold(coords, size, dilation)
        pooling = sp.rules.active_pooling_table(coords)
        return strided.out_coords, strided.neighbors, same.neighbors, pooling, *strided.pairs()

    for actual, expected in zip(tables(coords), tables(coords.cpu().numpy()), strict=True):
        np.testing.assert_array_equal(actual.cpu().numpy(), expected, strict=True)


def draw_net_and_input(data, geometry, device):
    """A net that goes down and, if it strides, up again, and an input for it on a grid without edges."""
    shape, size, stride, padding, dilation = geometry
    channels = data.draw(st.integers(1, 24), label="channels")
    x = draw_tensor(data, shape, channels, device)

    def layer(kind, *sizes, **options):
        if "Conv" not in kind:
            return getattr(sp.nn, f"{kind}{len(shape)}d")(*sizes)
        groups = data.draw(st.sampled_from([1, channels]), label="groups")
        return getattr(sp.nn, f"{kind}{len(shape)}d")(channels, channels, *sizes, groups=groups, **options)

    down = data.draw(st.sampled_from(["Conv", "MaxPool", "AvgPool"]), label="down")
    net = sp.nn.Sequential(
        layer("SubmanifoldConv", size, dilation), layer(down, size, stride, padding, dilation)
    )
    net.append(layer("InverseConv", size) if max(stride) > 1 else layer("ConvTranspose", 2))
    return net.to(x.features), sp.SparseTensor(x.features, x.coords, batch_size=x.batch_size)


def assert_same_tensor(actual, expected):
    """Whatever the order of their rows."""
    actual, expected = (sp.coalesce(x.features, x.coords) for x in (actual, expected))
    assert torch.equal(actual.coords, expected.coords)
    assert_close(actual.features, expected.features)


@seeded
@given(geometries(), st.data())
def test_row_order_changes_nothing(device, geometry, data):
    net, x = draw_net_and_input(data, geometry, device)
    order = torch.randperm(len(x.coords))
    assert_same_tensor(net(sp.SparseTensor(x.features[order], x.coords[order])), net(x))


@seeded
@given(geometries(), st.data())
def test_other_samples_change_nothing_even_with_nan(device, geometry, data):
    net, x = draw_net_and_input(data, geometry, device)
    other = draw_tensor(data, geometry[0], 1, device).coords
    poisoned = sp.SparseTensor(x.features.new_full((len(other), x.features.shape[1]), torch.nan), other)
    y = net(sp.collate([x, poisoned]))
    assert_same_tensor(sp.functional.prune(y, y.coords[:, 0] < x.batch_size), net(x))


@seeded
@given(geometries(), st.data())
def test_shifting_by_whole_strides_changes_nothing(device, geometry, data):
    net, x = draw_net_and_input(data, geometry, device)
    strides = st.one_of(st.integers(-9, 9), st.integers(-(2**29), 2**29))
    shift = x.coords.new_tensor(
        [0, *(stride * data.draw(strides, label="strides") for stride in geometry[2])]
    )
    y = net(sp.SparseTensor(x.features, x.coords + shift))
    assert_same_tensor(sp.SparseTensor(y.features, y.coords - shift), net(x))

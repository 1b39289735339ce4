import itertools

import numpy as np
import pytest
import torch
from sites import random_coords

import sparsepool as sp
from sparsepool.kernels import backends, search
from sparsepool.kernels.conv import Wanted
from sparsepool.rules.geometry import submanifold_geometry
from sparsepool.rules.links import plan

INT32_MAX = 2**31 - 1

# grid, kernel_size, stride, padding, dilation
GEOMETRIES = [
    ((300,), (3,), (1,), (1,), (1,)),
    ((300,), (40,), (3,), (7,), (2,)),
    ((19, 23), (2, 3), (2, 1), (0, 2), (1, 2)),
    ((19, 23), (1, 1), (2, 3), (0, 1), (1, 1)),
    ((19, 23), (3, 3), (4, 6), (1, 0), (2, 4)),
    ((9, 10, 11), (2, 2, 2), (2, 2, 2), (0, 0, 0), (1, 1, 1)),
    ((9, 10, 11), (3, 3, 3), (2, 2, 2), (1, 1, 1), (1, 1, 1)),
    ((9, 10, 11), (3, 1, 1), (2, 1, 1), (0, 0, 0), (1, 1, 1)),
    ((9, 10, 11), (5, 5, 5), (1, 1, 1), (2, 2, 2), (1, 1, 1)),
    ((5, 6, 4, 7), (3, 2, 3, 2), (1, 2, 1, 3), (1, 0, 1, 1), (1, 1, 1, 2)),
]
geometries = pytest.mark.parametrize("shape, size, stride, padding, dilation", GEOMETRIES)


def shifts(size, padding, dilation):
    return [np.multiply(j, dilation) - padding for j in itertools.product(*map(range, size))]


def neighbors_by_lookup(coords, out_coords, size, stride, padding, dilation):
    rows = {tuple(site): row for row, site in enumerate(coords.tolist())}
    return [
        [rows.get((batch, *np.multiply(site, stride) + shift), -1) for batch, *site in out_coords.tolist()]
        for shift in shifts(size, padding, dilation)
    ]


def sites_by_lookup(coords, size, stride, padding, dilation, shape):
    reached = {
        (batch, *((site - shift) // stride).tolist())
        for shift in shifts(size, padding, dilation)
        for batch, *site in coords.tolist()
        if not ((site - shift) % stride).any()
    }
    if shape:
        last = (
            np.add(shape, np.multiply(2, padding)) - np.multiply(dilation, np.subtract(size, 1)) - 1
        ) // stride
        reached = {site for site in reached if min(site) >= 0 and (site[1:] <= last).all()}
    return [list(site) for site in sorted(reached)]


@geometries
@pytest.mark.parametrize("bounded", [True, False])
def test_numpy_convolution_rules_match_a_dictionary(shape, size, stride, padding, dilation, bounded):
    coords = random_coords(40, shape).numpy()
    coords[:, 1:] -= 0 if bounded else 7
    shape = shape if bounded else None
    rules = sp.rules.convolution(coords, size, stride, padding, dilation, shape)
    assert rules.out_coords.dtype == rules.neighbors.dtype == np.int32
    assert rules.out_coords.tolist() == sites_by_lookup(coords, size, stride, padding, dilation, shape)
    expected = neighbors_by_lookup(coords, rules.out_coords, size, stride, padding, dilation)
    assert rules.neighbors.tolist() == expected


@geometries
def test_numpy_submanifold_rules_match_a_dictionary(shape, size, stride, padding, dilation):
    coords = random_coords(100, shape).numpy()
    rules = sp.rules.submanifold(coords, size, dilation)
    same = np.multiply(dilation, np.subtract(size, 1)) // 2
    assert rules.out_coords.tolist() == coords.tolist()
    assert rules.neighbors.tolist() == neighbors_by_lookup(coords, coords, size, 1, same, dilation)


def assert_equal_to_numpy(build, coords, device):
    ours, twin = build(coords.to(device)), build(coords.numpy())
    assert ours.neighbors.device.type == device.type
    for tensor, array in zip(
        [ours.out_coords, ours.neighbors, *ours.pairs()],
        [twin.out_coords, twin.neighbors, *twin.pairs()],
        strict=True,
    ):
        assert tensor.dtype == torch.int32
        np.testing.assert_array_equal(tensor.cpu().numpy(), array)


@geometries
@pytest.mark.parametrize("rows", [0, 1, 300])
def test_every_builder_gives_the_same_tables(device, rows, shape, size, stride, padding, dilation):
    coords = random_coords(rows, shape)
    assert_equal_to_numpy(lambda c: sp.rules.submanifold(c, size, dilation), coords, device)
    assert_equal_to_numpy(
        lambda c: sp.rules.convolution(c, size, stride, padding, dilation, shape), coords, device
    )
    coords[:, 1:] -= 5
    assert_equal_to_numpy(lambda c: sp.rules.convolution(c, size, stride, padding, dilation), coords, device)


def test_builders_agree_on_many_sites(device):
    coords = random_coords(40_000, (50, 60, 70), batch_size=3)
    assert_equal_to_numpy(lambda c: sp.rules.submanifold(c, 3), coords, device)
    assert_equal_to_numpy(lambda c: sp.rules.convolution(c, 3, 2, 1), coords, device)


def test_pairs_list_each_offsets_links_by_output_row():
    pairs = sp.rules.submanifold(np.array([[0, 2], [0, 0], [0, 1]]), 3).pairs()
    assert [p.tolist() for p in pairs] == [[[2, 0], [1, 2]], [[0, 0], [1, 1], [2, 2]], [[2, 1], [0, 2]]]


def test_the_ends_of_int32_are_not_neighbours(device):
    coords = torch.tensor([[0, INT32_MAX], [0, -INT32_MAX - 1], [0, INT32_MAX - 1]], device=device)
    assert sp.rules.submanifold(coords, 3).neighbors.tolist() == [[2, -1, -1], [0, 1, 2], [-1, -1, 0]]
    assert sp.rules.convolution(coords, 2, 2).out_coords.tolist() == [[0, -(2**30)], [0, 2**30 - 1]]
    with pytest.raises(ValueError, match="must fit int32"):
        sp.rules.convolution(coords, 3, padding=1)


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"kernel_size": 0}, ValueError, "kernel_size"),
        ({"kernel_size": 101}, ValueError, "1030301 offsets; the limit is 32768"),
        ({"kernel_size": (3, 3)}, ValueError, "each of the 3 axes"),
        ({"kernel_size": 2.5}, TypeError, "kernel_size"),
        ({"kernel_size": 3, "stride": 0}, ValueError, "stride"),
        ({"kernel_size": 3, "padding": -1}, ValueError, "padding"),
        ({"kernel_size": 3, "dilation": 0}, ValueError, "dilation"),
        ({"kernel_size": 5, "spatial_shape": (4, 4, 4)}, ValueError, "output grid"),
    ],
)
def test_bad_geometry_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        sp.rules.convolution(random_coords(5, (4, 4, 4)), **arguments)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "rows, multiprocessors",
    [(9_000, 2), pytest.param(1_500_000, backends.Switches.multiprocessors, marks=pytest.mark.large)],
)
def test_the_gpu_sorts_as_the_cpu_does_with_many_items_a_thread(rows, multiprocessors):
    coords = random_coords(rows, (300, 300, 40), batch_size=2)
    coords[:, 1:] = coords[:, 1:] * torch.tensor([1, 1, 9_000]) - 77
    for build in lambda c: sp.rules.submanifold(c, (3, 3, 1)), lambda c: sp.rules.convolution(c, 2, 2):
        with backends.switched(multiprocessors=multiprocessors):
            ours, twin = build(coords.cuda()), build(coords)
        assert torch.equal(ours.out_coords.cpu(), twin.out_coords)
        assert torch.equal(ours.neighbors.cpu(), twin.neighbors)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [200, 2048, 5000])
def test_tiles_hold_every_link_and_a_chunk_ends_with_its_heaviest(monkeypatch, rows):
    monkeypatch.setattr(search, "_CHUNK_BITS", 11)
    coords = random_coords(rows, (30, 30, 30)).cuda()
    sites = sp.SparseTensor(coords, coords)._sites
    tiles = plan(sites, sites, submanifold_geometry(3, 3, 1), False, Wanted("tiles")).links.table
    assert torch.equal(tiles.rows.sort().values, torch.arange(rows).to(coords))
    used = (tiles.used >> torch.arange(27).to(coords)[:, None]) % 2
    neighbors = tiles.neighbors.where(used.repeat_interleave(64, 1) == 1, -1)[:, :rows]
    assert torch.equal(neighbors, sp.rules.submanifold(coords, 3).neighbors[:, tiles.rows])
    work = used.sum(0).view(-1, 4).sum(1)[: rows // 256]
    for chunk in work.split(2**11 // 256):
        assert torch.equal(chunk, chunk.sort().values)

"""A compiled network builds its decoder's tables while the host counts the encoder's sites."""

import copy

import pytest
import torch
from marks import WHERE, whole_graphs
from networks import results
from sites import random_tensor
from tolerance import assert_close

import sparsepool as sp
from sparsepool.kernels import search, sites

pytestmark = whole_graphs


class Hourglass(torch.nn.Module):
    def __init__(self):
        super().__init__()
        down = [sp.nn.Conv2d(3, 3, 2, 2) for _ in range(2)]
        up = [sp.nn.InverseConv2d(3, 3, 2) for _ in range(2)]
        first, last = sp.nn.SubmanifoldConv2d(3, 3, 3), sp.nn.SubmanifoldConv2d(3, 3, 5)
        self.layers = sp.nn.Sequential(first, *down, *up, last)

    def forward(self, features, coords):
        return self.layers(sp.SparseTensor(features, coords, batch_size=2)).features


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize("training", [False, True])
def test_each_table_comes_before_the_first_count_that_it_does_not_need(where, training, monkeypatch):
    torch.compiler.reset()
    plain, x, order = Hourglass().to(where), random_tensor(90, 3, (16, 16), where), []
    twin, inputs = copy.deepcopy(plain), (x.features.detach(), x.coords)
    fill, reach = search._fill, sites.reach
    with torch.compiler.config.patch(force_disable_caches=True), torch.set_grad_enabled(training):
        expected = results(plain, plain, inputs) if training else [plain(*inputs)]
        monkeypatch.setattr(
            search, "_fill", lambda *args: order.append(args[1].geometry.size[0]) or fill(*args)
        )
        monkeypatch.setattr(sites, "reach", lambda *args: order.append("count") or reach(*args))
        compiled = torch.compile(twin, fullgraph=True, dynamic=True)
        actual = results(twin, compiled, inputs) if training else [compiled(*inputs)]
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs)
    assert order == [3, 5, "count", 2, 2, "count", 2, 2]

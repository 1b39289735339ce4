"""A compiled network checks its coordinates while its first layers run."""

import copy

import pytest
import torch
from marks import WHERE, whole_graphs
from sites import random_tensor
from tolerance import assert_close
from torch.fx.experimental.proxy_tensor import make_fx

import sparsepool as sp
from sparsepool.kernels import sites
from sparsepool.kernels.rewrites import late_check

pytestmark = whole_graphs


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = sp.nn.ConvBlock(sp.nn.SubmanifoldConv2d(3, 16, 3), sp.nn.BatchNorm(16))
        self.down = sp.nn.Conv2d(16, 4, 2, 2)

    def forward(self, features, coords):
        return self.down(self.stem(sp.SparseTensor(features, coords, (16, 16), 2))).features


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize("training", [False, True])
def test_bad_coordinates_are_refused_and_leave_no_trace(where, training, monkeypatch):
    torch.compiler.reset()
    net, x, late = Encoder().to(where).train(training), random_tensor(90, 3, (16, 16), where), []
    check = late_check.check_and_reach.run
    monkeypatch.setattr(late_check.check_and_reach, "run", lambda *args: late.append(args) or check(*args))
    compiled, features = torch.compile(net, fullgraph=True, dynamic=True), x.features.detach()
    with torch.compiler.config.patch(force_disable_caches=True), torch.no_grad():
        assert_close(compiled(features, x.coords.long()), net(features, x.coords))
        before = copy.deepcopy(net.state_dict())
        for row, message in [
            (x.coords[0].tolist(), "repeated sites"),
            ([0, 2**31 - 1, -(2**31)], "the limit is|outside spatial_shape"),
            ([2, 0, 0], "batch indices"),
            ([0, 2**32, 0], "must fit int32"),
        ]:
            coords = x.coords.long()
            coords[-1] = torch.tensor(row)
            with pytest.raises(ValueError, match=message):
                compiled(features, coords)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert len(late) == (0 if training else 5)


def _convolved(x):
    return sp.functional.submanifold_conv(x, torch.ones(3, 3, 3, 3))


def _strided(x, size=2):
    return sp.functional.conv(x, torch.ones(3, size, size, 3), stride=2).features


CASES = {
    "plain": lambda x: _strided(_convolved(x)),
    "no layer before": _strided,
    "no strided layer": lambda x: _convolved(x).features,
    "two strided layers": lambda x: (_strided(y := _convolved(x)), _strided(y, 3)),
    "indexes by coordinates": lambda x: (x.dense(), _strided(_convolved(x))),
}


@pytest.mark.parametrize("case", CASES)
def test_the_check_moves_only_past_convolutions_and_to_one_place(case):
    def run(features, coords):
        return CASES[case](sp.SparseTensor(features, coords, (16, 16), 2))

    x = random_tensor(90, 3, (16, 16))
    inputs = x.features.detach(), x.coords
    program = make_fx(run, tracing_mode="symbolic")(*inputs)
    program.graph.eliminate_dead_code()
    (sort,) = program.graph.find_nodes(op="call_function", target=sites.sort_sites.registered)
    late_check.check_at_first_reach(sort)
    program.recompile()
    assert (sort not in program.graph.nodes) == (case == "plain")
    torch.testing.assert_close(program(*inputs), run(*inputs))

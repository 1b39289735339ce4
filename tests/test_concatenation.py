"""Convolutions that read the parts of a `cat` where they lie, and the rewrite that brings them about."""

import copy

import pytest
import torch
from marks import WHERE, whole_graphs
from networks import results
from sites import random_tensor
from tolerance import assert_close
from torch.fx.experimental.proxy_tensor import make_fx

import sparsepool as sp
from sparsepool.kernels import backends, conv
from sparsepool.kernels.batch_norm import Norm
from sparsepool.kernels.rewrites import concatenation
from sparsepool.rules.geometry import submanifold_geometry
from sparsepool.rules.links import plan


def assert_parts_match_float64(where, dtype, channels, size=3):
    *widths, outputs = channels
    x = random_tensor(700, sum(widths), (8, 8, 8), where, dtype)
    whole, sites = x.features.detach(), x._sites
    weight = torch.randn(outputs, size, size, size, sum(widths), device=where, dtype=dtype)
    grad, (mean, variance) = whole.new_empty(700, outputs).normal_(), torch.rand(2, outputs, device=where) + 1
    wanted = conv.wanted_by(weight.shape, 1, dtype, whole.is_cuda, (True, True))
    links = plan(sites, sites, submanifold_geometry(3, size, 1), False, wanted).links
    exact_weight = weight.double().requires_grad_()
    exact = sp.functional.submanifold_conv(x.with_features(whole.double()), exact_weight).features

    parts, norm = whole.split(widths, 1), Norm(None, None, mean, variance, None, 0.0, 0.0, False)
    no_norm = norm._replace(running_mean=None, running_var=None)
    assert_close(concatenation.conv_of_parts(*parts, weight, None, None, no_norm, links, False), exact)
    assert_close(
        concatenation.conv_of_parts(*parts, weight, None, grad, norm, links, True),
        ((exact - mean) / variance.double().sqrt() + grad).relu(),
    )
    assert_close(
        concatenation.weight_grad_of_parts(*parts, grad, weight, links),
        torch.autograd.grad(exact, exact_weight, grad.double())[0],
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "channels",
    [(8, 3, 20), (96, 32, 96), (64, 32, 32), (96, 96, 64), (256, 128, 136), (40, 300, 72)],
    ids=str,
)
@pytest.mark.parametrize("capability", [75, 86, 90])
def test_each_cards_kernels_read_two_parts(dtype, capability, channels):
    with backends.switched(capability=capability, multiprocessors=1):
        assert_parts_match_float64("cuda", dtype, channels)


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize(
    ("channels", "size"), [((16, 8, 8), 1), ((128, 64, 128), 3), ((5, 11, 8), 3)], ids=str
)
def test_parts_of_any_width_give_what_their_concatenation_does(where, channels, size):
    assert_parts_match_float64(where, torch.float32, channels, size)


@pytest.fixture
def rewrites_on_the_cpu(monkeypatch):
    """There the operators join the parts after all."""
    real = concatenation._can_stay_apart
    monkeypatch.setattr(concatenation, "_can_stay_apart", lambda x: type(x) is not torch.Tensor or real(x))


class Segmenter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.unet = sp.models.UNet(3, 2, (8, 8), (1, 1), stem_kernel=3)

    def forward(self, features, coords):
        return self.unet(sp.SparseTensor(features, coords, batch_size=2)).features


@whole_graphs
@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize("training", [True, False])
def test_a_compiled_unet_joins_nothing(where, training, rewrites_on_the_cpu, monkeypatch):
    torch.compiler.reset()
    plain, x, calls = Segmenter().to(where).train(training), random_tensor(200, 3, (8, 8, 8), where), []
    for op in concatenation.conv_of_parts, concatenation.weight_grad_of_parts:
        monkeypatch.setattr(
            op, "run", lambda *args, name=op.name, run=op.run: calls.append(name) or run(*args)
        )
    twin, inputs = copy.deepcopy(plain), (x.features.detach(), x.coords)
    compiled = torch.compile(twin, fullgraph=True, dynamic=True)
    with torch.compiler.config.patch(force_disable_caches=True), torch.set_grad_enabled(training):
        ours, theirs = (
            [*(results(net, call, inputs) if training else [call(*inputs)]), *net.buffers()]
            for net, call in [(twin, compiled), (plain, plain)]
        )
    for actual, expected in zip(ours, theirs, strict=True):
        assert_close(actual, expected, torch.float32)
    assert calls == ["conv_of_parts"] * 2 + ["weight_grad_of_parts"] * 2 * training


def _convolve(x, joined, groups=1):
    weight = torch.ones(2, 3, 3, joined.shape[1] // groups)
    return sp.functional.submanifold_conv(x.with_features(joined), weight, groups=groups).features


CASES = {
    "plain": lambda x, a: _convolve(x, torch.cat([a + 1, a + 2], 1)),
    "read by others too": lambda x, a: (_convolve(x, joined := torch.cat([a + 1, a + 2], 1)), joined.sum()),
    "three parts": lambda x, a: _convolve(x, torch.cat([a + 1, a + 2, a + 3], 1)),
    "rows": lambda x, a: _convolve(x, torch.cat([a[:9] + 1, a[9:] + 2])),
    "groups": lambda x, a: _convolve(x, torch.cat([a + 1, a + 2], 1), groups=2),
    "two types": lambda x, a: _convolve(x, torch.cat([a + 1, a.half()], 1)),
    "an input": lambda x, a: _convolve(x, torch.cat([a + 1, a], 1)),
    "a view of an input": lambda x, a: _convolve(x, torch.cat([a + 1, a[:, :4]], 1)),
    "a piece of an input": lambda x, a: _convolve(x, torch.cat([a + 1, a.split(4, 1)[0]], 1)),
}


@whole_graphs
@pytest.mark.parametrize("case", CASES)
def test_a_concatenation_goes_only_where_nothing_else_could_tell(case, rewrites_on_the_cpu):
    x = random_tensor(30, 8, (8, 8))
    inputs = x.features.detach(), x.coords

    def run(features, coords):
        return CASES[case](sp.SparseTensor(features, coords, batch_size=2), features)

    program = make_fx(run, tracing_mode="fake")(*inputs)
    program.graph.eliminate_dead_code()
    (joined,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default)
    concatenation.leave_apart(joined)
    program.recompile()
    assert (joined not in program.graph.nodes) == (case == "plain")
    torch.testing.assert_close(program(*inputs), run(*inputs))

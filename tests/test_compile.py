"""torch.compile, on networks that use every layer between them."""

import copy
import warnings

import networks
import pytest
import torch
from marks import WHERE, whole_graphs
from networks import NETWORKS, results, trained
from sites import line, random_tensor
from tolerance import assert_close

import sparsepool as sp
from sparsepool.kernels import search


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(Dynamo|Graph break)")
        yield


def assert_all_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs)


def assert_one_graph_follows(kind, where, backend, training):
    plain = trained(kind, where).train(training)
    twin = copy.deepcopy(plain)
    compiled = torch.compile(twin, fullgraph=True, dynamic=True, backend=backend)
    for index, rows in enumerate([150, 90, 300]):
        inputs = kind.inputs(rows, where)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            if training:
                assert_all_close(results(twin, compiled, inputs), results(plain, plain, inputs))
            else:
                with torch.no_grad():
                    assert_close(compiled(*inputs), plain(*inputs))
    for ours, theirs in zip(twin.buffers(), plain.buffers(), strict=True):
        assert_close(ours, theirs, torch.float32)


@whole_graphs
@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize("kind", NETWORKS)
def test_training_is_one_graph_for_any_number_of_sites(kind, where):
    assert_one_graph_follows(kind, where, "inductor" if where == "cuda" else "aot_eager", training=True)


@whole_graphs
@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize("training", [True, False])
def test_inductor_takes_the_layers(where, training):
    assert_one_graph_follows(networks.FromSites, where, "inductor", training)


@whole_graphs
@pytest.mark.parametrize("where", WHERE)
def test_a_tensor_may_come_in_and_go_out_whatever_was_done_with_it_before(where):
    net = sp.nn.Sequential(sp.nn.SubmanifoldConv2d(3, 4, 3), sp.nn.Conv2d(4, 4, 2, 2)).to(where)
    compiled, up = torch.compile(net, fullgraph=True, dynamic=True, backend="aot_eager"), sp.nn.Unpool2d()
    x = random_tensor(90, 3, (16, 16), where)
    compiled(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        for y in x, random_tensor(150, 3, (20, 20), where, batch_size=3):
            assert_close(up(compiled(y)).features, up(net(y)).features)
            y.coords[:, 1:] = y.coords[:, 1:].flip(1)
            assert torch.equal(compiled(y).coords, net(y).coords)


@whole_graphs
@pytest.mark.parametrize("where", WHERE)
def test_compiled_training_searches_no_more_than_the_plain_model(where, monkeypatch):
    searches, fill = [], search._fill
    monkeypatch.setattr(search, "_fill", lambda *args: searches.append(fill(*args)))
    net = sp.models.UNet(16, 2, (16, 16), (2, 2), stem_kernel=3).to(where)

    def count(model):
        searches.clear()
        model(random_tensor(90, 16, (8, 8, 8), where)).features.sum().backward()
        return len(searches)

    assert count(torch.compile(net, fullgraph=True, dynamic=True, backend="aot_eager")) == count(net) == 4


@whole_graphs
def test_a_compiled_norm_follows_its_settings():
    block = sp.nn.ConvBlock(sp.nn.SubmanifoldConv2d(3, 4, 3), sp.nn.BatchNorm(4)).eval()
    compiled, x = (
        torch.compile(block, fullgraph=True, dynamic=True, backend="eager"),
        random_tensor(90, 3, (16, 16)),
    )
    before = torch._dynamo.config.specialize_float
    for block.norm.eps in 1e-5, 0.5:
        assert_close(compiled(x).features, block(x).features)
    block.norm.train()
    assert_close(compiled(x).features, block(x).features)
    assert torch._dynamo.config.specialize_float == before


@whole_graphs
def test_a_compiled_program_refuses_what_the_plain_one_does_and_a_level_of_one_site():
    def run(features, coords):
        return sp.functional.sum_pool(sp.SparseTensor(features, coords), 4).features

    compiled, features = (
        torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager"),
        torch.ones(3, 1),
    )
    assert compiled(features, torch.tensor([[0, 0], [0, 1], [0, 4]])).tolist() == [[2], [1]]
    with pytest.raises(ValueError, match="repeated sites"):
        compiled(features, torch.tensor([[0, 0], [0, 4], [0, 4]]))
    with pytest.raises(RuntimeError, match=">= 2"):
        compiled(features, torch.tensor([[0, 0], [0, 1], [0, 2]]))


@whole_graphs
def test_a_compiled_sum_still_checks_its_sites():
    compiled = torch.compile(lambda x, y: (x + y).features, fullgraph=True, backend="aot_eager")
    assert compiled(line([1, 2]), line([10, 20])).tolist() == [[11], [22]]
    with pytest.raises(ValueError, match="row for row"):
        compiled(line([1, 2]), line([10, 20], sites=[1, 0]))


@whole_graphs
def test_an_edit_of_coords_inside_the_graph_is_refused():
    def run(features, coords):
        x = sp.SparseTensor(features, coords, batch_size=1)
        x.coords[:, 1:] += 1
        return sp.functional.sum_pool(x, 2).features

    with pytest.raises(RuntimeError, match="edited in place"):
        torch.compile(run, fullgraph=True, backend="aot_eager")(torch.ones(4, 1), line([0] * 4).coords)


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize("kind", [networks.FromSites, networks.StandIn])
def test_without_fullgraph_the_results_are_the_same_down_to_one_site(kind, where):
    plain = trained(kind, where).eval()
    compiled = torch.compile(plain, backend="aot_eager")
    for rows in 150, 90:
        inputs = kind.inputs(rows, where)
        assert_all_close(results(plain, compiled, inputs), results(plain, plain, inputs))
    inputs = [tensor[:1] for tensor in inputs]
    assert_close(compiled(*inputs), plain(*inputs))

"""torch.export, ONNX and the other tracers. Each program runs on sites that its export did not see."""

import io

import networks
import pytest
import torch
from marks import WHERE
from networks import NETWORKS, results, trained
from sites import line, random_tensor
from tolerance import assert_close
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import sparsepool as sp

needs_export = pytest.mark.skipif(torch.__version__ < "2.11", reason="older exporters are not supported")


def any_rows(inputs):
    rows = torch.export.Dim("rows", min=2)
    return tuple({0: rows} for _ in inputs)


def saved_and_loaded(program):
    file, program.example_inputs = io.BytesIO(), None  # Torch would pickle them.
    torch.export.save(program, file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


@needs_export
@pytest.mark.parametrize("kind", NETWORKS)
def test_an_exported_program_gives_the_results_and_their_gradients(device, kind):
    net, seen, unseen = trained(kind, device).eval(), kind.inputs(150, device), kind.inputs(300, device)
    program = saved_and_loaded(torch.export.export(net, seen, dynamic_shapes=any_rows(seen)))
    for ours, theirs in zip(
        results(program, program, unseen)[:2], results(net, net, unseen)[:2], strict=True
    ):
        assert_close(ours, theirs)


@needs_export
def test_an_exported_program_takes_and_gives_sparse_tensors(device):
    net = sp.nn.Sequential(networks.Layers(), sp.nn.MaxPool2d(2)).to(device).eval()
    seen, unseen = (random_tensor(rows, 3, (16, 16), device) for rows in (150, 90))
    rows = {0: torch.export.Dim("rows", min=2)}
    program = saved_and_loaded(torch.export.export(net, (seen,), dynamic_shapes=([rows, rows],)))
    actual, expected = (sp.functional.unpool(run(unseen)) for run in (program, net))
    assert torch.equal(actual.coords, unseen.coords)
    assert_close(actual.features, expected.features)


def in_onnx_runtime(net, seen, folder):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    path = folder / "model.onnx"
    torch.onnx.export(net, seen, path, dynamo=True, dynamic_shapes=any_rows(seen), verbose=False)
    model = onnx.load(path)
    assert {node.domain for node in model.graph.node} == {""}
    session = runtime.InferenceSession(path)
    names = [each.name for each in session.get_inputs()]

    def run(*inputs):
        feeds = {name: tensor.cpu().numpy() for name, tensor in zip(names, inputs, strict=True)}
        return torch.from_numpy(session.run(None, feeds)[0])

    return run


@needs_export
@pytest.mark.parametrize("kind", NETWORKS)
def test_onnx_runtime_gives_the_results(tmp_path, kind):
    net = trained(kind).eval()
    run, unseen = in_onnx_runtime(net, kind.inputs(150), tmp_path), kind.inputs(300)
    assert_close(run(*unseen), net(*unseen))


class Small(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = sp.nn.Sequential(
            sp.nn.SubmanifoldConv2d(3, 16, 3), sp.nn.Conv2d(16, 2, 2, 2), sp.nn.InverseConv2d(2, 2, 2)
        )

    def forward(self, features, coords):
        return self.layers(sp.SparseTensor(features, coords, batch_size=2)).features


@needs_export
@pytest.mark.parametrize("where", WHERE)
def test_onnx_runtime_takes_far_sites_and_fails_on_bad_ones(tmp_path, where):
    net = Small().to(where).eval()
    run = in_onnx_runtime(net, networks.sites(150, where), tmp_path)
    features, coords = networks.sites(200, where)
    for shift in [0, -(2**30) - 1, 2**30], [0, 2**24 + 1, -70_000]:
        far = torch.cat([coords[:100], coords[100:] + coords.new_tensor(shift)])
        assert_close(run(features, far), net(features, far))
        assert_close(run(features[:1], far[-1:]), net(features[:1], far[-1:]))
    for bad in torch.cat([coords[1:], coords[-1:]]), coords + coords.new_tensor([1, 0, 0]):
        with pytest.raises(Exception, match="out of data bounds"):
            run(features, bad)


def test_jit_trace_is_refused():
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace"):
        torch.jit.trace(Small(), networks.sites(20))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_records_the_kernels(device, pre_dispatch):
    net = Small().to(device).requires_grad_(False)
    traced, unseen = (
        make_fx(net, pre_dispatch=pre_dispatch)(*networks.sites(50, device)),
        networks.sites(90, device),
    )
    assert torch.equal(traced(*unseen), net(*unseen))


def test_fake_tensors_get_shapes_and_leave_real_sites_alone(device):
    x, conv = line([1, 2, 4], device), sp.nn.SubmanifoldConv1d(1, 5, 3, device=device)
    with FakeTensorMode(allow_non_fake_inputs=True):
        rows = torch.empty(7, 3, device=device)
        assert sp.nn.BatchNorm(3, device=device)(rows).shape == (7, 3)
        assert conv(x).features.shape == (3, 5)
    assert torch.equal(conv(x).features, conv(line([1, 2, 4], device)).features)

"""A net with every kind of layer, put through what people do with torch modules."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
from marks import WHERE
from networks import Layers as Net
from sites import random_tensor
from tolerance import assert_close
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import sparsepool as sp


def scan(device, rows=150):
    return random_tensor(rows, 3, (16, 16), device)


def results(net, x, run=None):
    """The output, and the gradients of the input and of every parameter that has one."""
    net.zero_grad()
    x = x.with_features(x.features.detach().requires_grad_())
    y = (net if run is None else run)(x).features
    y.square().sum().backward()
    return [y.detach(), x.features.grad, *(p.grad for p in net.parameters() if p.requires_grad)]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_all_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs)


def through_state_dict(net):
    file = io.BytesIO()
    torch.save(net.state_dict(), file)
    with torch.device("meta"):
        other = Net()
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True), assign=True)
    return other


@pytest.mark.parametrize(
    "duplicate", [through_state_dict, copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))]
)
def test_a_copy_of_a_trained_net_gives_the_same_bits_and_shares_nothing(device, duplicate):
    net, x = Net().to(device), scan(device)
    results(net, x)
    other = duplicate(net)
    expected = results(net.eval(), x)
    for tensor in net.state_dict().values():
        tensor.zero_()
    assert_same(results(other.eval(), x), expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_tensor_keeps_its_way_up(device, duplicate):
    with torch.no_grad():
        x = sp.functional.max_pool(scan(device), 2)
        assert_same(sp.functional.unpool(duplicate(x)).features, sp.functional.unpool(x).features)


def test_parametrised_and_swapped_weights_are_used(device):
    net, x = Net().to(device).eval(), scan(device)
    other = Net().to(device).eval()
    expected = other(x).features
    assert_same(torch.func.functional_call(net, dict(other.named_parameters()), x).features, expected)
    torch.nn.utils.parametrizations.weight_norm(other.block.conv)
    assert_close(other(x).features, expected)
    assert results(other, x)[-1] is not None
    assert other.block.conv.parametrizations.weight.original0.grad.any()


def load(clouds):
    return sp.collate([sp.functional.avg_pool(sp.voxelize(cloud, cloud, 0.1).tensor, 1) for cloud in clouds])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_dataloader_workers_give_the_same_batches(start, where):
    clouds = list(torch.randn(4, 3_000, 3))
    conv = sp.nn.SubmanifoldConv3d(3, 4, 3, device=where)
    # This wakes the thread pool and the GPU first, neither of which a forked worker can use.
    expected = [conv(load(pair).to(where)) for pair in (clouds[:2], clouds[2:])]
    pinned = where == "cuda"
    loader = DataLoader(
        clouds,
        2,
        num_workers=1,
        collate_fn=load,
        pin_memory=pinned,
        multiprocessing_context=start,
        timeout=120,
    )
    for batch, wanted in zip(loader, expected, strict=True):
        assert not pinned or (batch.features.is_pinned() and batch.coords.is_pinned())
        y = conv(batch.to(where, non_blocking=True))
        assert_same((y.coords, y.features), (wanted.coords, wanted.features))


def test_hooks_see_every_module_and_change_nothing(device):
    net, x, seen = Net().to(device), scan(device), set()
    expected = results(net, x)
    modules = set(net.modules())
    for module in modules:
        module.register_forward_hook(lambda module, *_: seen.add(module))
    assert_all_close(results(net, x), expected)
    assert seen == modules


def test_a_hook_may_replace_a_fusible_output(device):
    net, x = Net().to(device).eval(), scan(device)
    net.block.conv.register_forward_hook(lambda _, inputs, y: y.with_features(y.features * 0))
    skip = net.stem(x)
    assert_same(net.block(skip, skip).features, skip.features)


@pytest.mark.parametrize("trains_weights", [True, False])
def test_frozen_norms_keep_their_statistics_and_pass_torchs_gradients(device, trains_weights):
    net, x = Net().to(device), scan(device)
    results(net, x)
    # This is how trainers find the norms to freeze.
    norms = [module for module in net.modules() if isinstance(module, torch.nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.eval().requires_grad_(trains_weights)
    before = copy.deepcopy(net.state_dict())
    actual = results(net, x)
    assert_same(net.state_dict(), before)

    net.block.norm = net.block.norm.state
    for norm in norms:
        norm.register_forward_hook(lambda *_: None)  # So torch computes it.
    assert_all_close(actual, results(net, x))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_bits(device, reentrant, autocast):
    net, x = sp.nn.Sequential(Net(), torch.nn.Dropout()).to(device), scan(device)

    def checkpointed(x):
        if not reentrant:
            return checkpoint(net, x, use_reentrant=False)
        # That kind follows gradients through plain tensors alone.
        return x.with_features(
            checkpoint(lambda rows: net(x.with_features(rows)).features, x.features, use_reentrant=True)
        )

    def seeded(run):
        torch.manual_seed(1)
        return results(net, x, torch.autocast(device.type, torch.bfloat16, enabled=autocast)(run))

    assert_same(seeded(checkpointed), seeded(net.forward))


def test_a_tree_has_the_features_and_the_coordinates_as_leaves(device):
    x = sp.functional.max_pool(scan("cpu"), 2)
    y = tree_map_only(torch.Tensor, lambda leaf: leaf.to(device, copy=True), {"x": x})["x"]
    assert_same(sp.functional.unpool(y).features.cpu(), sp.functional.unpool(x).features)
    assert tree_map_only(torch.Tensor, lambda leaf: leaf, x)._sites is x._sites
    with pytest.raises(ValueError, match="a row a site"):
        tree_map_only(torch.Tensor, lambda leaf: leaf[leaf.is_floating_point() :], x)
    with pytest.raises(TypeError, match="coords must be integers"):
        tree_map_only(torch.Tensor, lambda leaf: leaf.half(), x)


def test_tables_built_in_inference_mode_serve_training(device):
    net, x = Net().to(device).eval(), scan(device)
    expected = results(net, x)
    with torch.inference_mode():
        made_there = sp.SparseTensor(x.features, x.coords, x.spatial_shape)
        assert_close(net(made_there).features, expected[0])
    assert_same(results(net, made_there), expected)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_sites_from_inference_mode_can_be_pruned_joined_and_read(device, mode):
    features = torch.ones(2, 1, device=device, requires_grad=True)
    with mode():
        x = sp.SparseTensor(features, torch.tensor([[0, 0], [0, 1]], device=device), (2,))
    y = sp.functional.union(x, sp.functional.prune(x, x.coords[:, 1] > 0))
    total = sp.functional.interpolate(y, torch.ones(1, 1, device=device)).sum() + x.dense().sum()
    assert torch.autograd.grad(total, features)[0].tolist() == [[1.5], [2]]


def strided_copy(tensor):
    return tensor.new_empty((*tensor.shape[::-1], 2))[..., 0].T.copy_(tensor)


def test_strided_input_and_gradients_change_nothing_at_any_layer(device):
    net, x = Net().to(device), scan(device)
    expected = results(net, x)

    def stride_input(_, arguments):
        if isinstance(arguments[0], sp.SparseTensor):
            return tuple(part.with_features(strided_copy(part.features)) for part in arguments)

    def stride_gradient(_, arguments, y):
        if isinstance(y, sp.SparseTensor):
            y.features.register_hook(strided_copy)

    for module in net.modules():
        module.register_forward_pre_hook(stride_input)
        module.register_forward_hook(stride_gradient)
    assert_all_close(
        results(net, sp.SparseTensor(x.features, strided_copy(x.coords), x.spatial_shape)), expected
    )


def test_inputs_are_left_as_they_were(device):
    x = scan(device)
    before = x.features.detach().clone(), x.coords.clone()
    results(Net().to(device), x)
    assert_same((x.features.detach(), x.coords), before)


def test_using_the_package_starts_neither_the_compiler_nor_cuda():
    script = """
import sys, torch
before = set(sys.modules)
import sparsepool as sp
sp.nn.MaxPool1d(2)(sp.nn.Conv1d(1, 1, 1)(sp.SparseTensor.from_dense(torch.ones(1, 1, 2))))
print(torch.cuda.is_initialized(), "torch._dynamo" in set(sys.modules) - before)
"""
    root = sp.__path__[0] + "/.."
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True, cwd=root).split() == ["False"] * 2
    )


@pytest.mark.gpu
def test_a_side_stream_gives_the_same_bits():
    net, x, stream = Net().cuda(), scan("cuda"), torch.cuda.Stream()
    expected = results(copy.deepcopy(net), x)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        late = torch.zeros_like(x.features)
        fresh = sp.SparseTensor(late, x.coords, x.spatial_shape)
        torch.cuda._sleep(10**8)  # A kernel on the wrong stream would overtake this, and read zeros.
        late.copy_(x.features.detach())
        actual = results(net, fresh)
    stream.synchronize()
    assert_same(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [1, 16])
def test_a_table_waits_for_the_stream_that_builds_it(groups):
    conv = sp.nn.SubmanifoldConv2d(16, 16, 3, groups=groups, device="cuda")
    x = random_tensor(5_000, 16, (70, 70), "cuda")
    conv(random_tensor(5_000, 16, (70, 70), "cuda"))  # Loading a kernel would synchronise.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        first = conv(x).features
    second = conv(x).features
    torch.cuda.synchronize()
    assert_same(second, first)


@pytest.mark.gpu
def test_a_training_step_on_cached_tables_replays_as_a_cuda_graph():
    net, x, stream = Net().cuda(), scan("cuda"), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        results(net, x)
    stream.synchronize()
    twin, graph = copy.deepcopy(net), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = results(net, x)
    for _ in range(2):
        x.features.detach().normal_()
        graph.replay()
        assert_all_close(replayed, results(twin, x))
    assert_same(net.state_dict(), twin.state_dict())


@pytest.mark.gpu
def test_a_table_built_in_one_capture_is_not_handed_to_the_next():
    conv, x = sp.nn.SubmanifoldConv2d(3, 4, 3, device="cuda").requires_grad_(False), scan("cuda")
    x = x.with_features(x.features.detach())
    expected = conv(sp.SparseTensor(x.features, x.coords)).features
    never_run, graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(never_run):
        conv(x)
    with torch.cuda.graph(graph):
        out = conv(x).features
    graph.replay()
    assert_same((out, conv(x).features), (expected, expected))

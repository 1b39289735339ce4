"""The gradients of a residual block's input, which a convolution adds in the place of autograd."""

import copy

import pytest
import torch
from marks import WHERE, whole_graphs
from sites import random_tensor
from tolerance import assert_close
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import sparsepool as sp
from sparsepool.kernels.padding import Onlooker


class Block(sp.nn.SparseModule):
    def __init__(self, way, bias=False, groups=1):
        super().__init__()
        self.way = way
        self.first, self.second, self.shortcut = (
            sp.nn.ConvBlock(sp.nn.SubmanifoldConv2d(16, 16, size, 1, count, bias), sp.nn.BatchNorm(16), False)
            for size, count in ((3, groups), (3, 1), (1, 1))
        )

    def forward(self, x):
        return WAYS[self.way][0](self, x)


def _shortcut_first(self, x):
    shortcut = self.shortcut(x)
    return self.second(self.first(x), shortcut)


# Each block, and how many sums it leaves to autograd.
WAYS = {
    "identity": (lambda self, x: self.second(self.first(x), x), 0),
    "one layer": (lambda self, x: self.first(x, x), 0),
    "shortcut": (lambda self, x: self.second(self.first(x), self.shortcut(x)), 0),
    "shortcut first": (_shortcut_first, 0),
    "twice": (lambda self, x: self.second(self.first(x, x), x), 1),
    "two in a row": (lambda self, x: self.second(y := self.first(x, x), y), 0),
    "of the output": (lambda self, x: self.second(y := self.first(x), self.shortcut(y)), 0),
}


def counting(kind):
    class Sums(kind):
        count = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.count += operator.overloadpacket.__name__ in ("add", "add_") and args[0].shape == (200, 16)
            return operator(*args, **kwargs or {})

    return Sums()


def setup(way, device, **options):
    block, x = Block(way, **options).to(device), random_tensor(200, 16, (16, 16), device)
    return block.eval(), x, torch.randn(200, 16, device=device)


def by_autograd(block, x, grad):
    """With `create_graph`, no convolution adds."""
    x = x.to(torch.float64)
    out = copy.deepcopy(block).double()(x).features
    return torch.autograd.grad(out, x.features, grad.double(), create_graph=True)[0]


@pytest.mark.parametrize("options", [{}, {"bias": True}, {"groups": 2}], ids=str)
@pytest.mark.parametrize("way", WAYS)
def test_the_sum_is_right_in_each_of_two_passes(device, way, options):
    block, x, grad = setup(way, device, **options)
    out = block(x).features
    for retain in True, False:
        (actual,) = torch.autograd.grad(out, x.features, grad, retain_graph=retain)
        assert_close(actual, by_autograd(block, x, grad))


@pytest.mark.skipif(torch.__version__ < "2.11", reason="an older torch may not tell a retained graph")
@pytest.mark.parametrize("mode", [Onlooker, TorchDispatchMode], ids=["plain", "traced"])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("where", WHERE)
def test_autograd_has_no_sum_left(where, way, mode):
    block, x, grad = setup(way, where)
    with counting(mode) as sums:
        (actual,) = torch.autograd.grad(block(x).features, x.features, grad)
    assert sums.count == WAYS[way][1]
    assert_close(actual, by_autograd(block, x, grad))


@whole_graphs
@pytest.mark.parametrize("way", ["identity", "shortcut", "twice"])
def test_a_compiled_backward_has_no_sum_left(way):
    (block, x, grad), sums = setup(way, "cpu"), []

    def count(program, _):
        sums.extend(program.graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor))
        return make_boxed_func(program)

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=lambda program, _: make_boxed_func(program), bw_compiler=count)
    out = torch.compile(block, fullgraph=True, backend=backend)(x).features
    assert_close(torch.autograd.grad(out, x.features, grad)[0], by_autograd(block, x, grad))
    assert len(sums) == WAYS[way][1]


@pytest.mark.parametrize("way", ["identity", "shortcut"])
def test_a_pass_that_stops_short_leaves_nothing_to_the_next(device, way):
    block, x, grad = setup(way, device)
    inner = block.first(x)
    out = block.second(inner, x if way == "identity" else block.shortcut(x)).features
    for retain in True, True, False:
        torch.autograd.grad(out, block.second.conv.weight, grad, retain_graph=retain)
    assert len(inner.features.grad_fn.meetings) <= 1
    expected = torch.autograd.grad(block.first(x).features, x.features, grad)
    assert_close(*torch.autograd.grad(inner.features, x.features, grad), *expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_hook_and_a_checkpoint_see_the_whole_gradient(device, reentrant):
    block, x, grad = setup("identity", device)
    features, seen = x.features * 1, []
    features.register_hook(seen.append)
    checkpoint(
        lambda rows: block(x.with_features(rows)).features, features, use_reentrant=reentrant
    ).backward(grad)
    assert_close(*seen, by_autograd(block, x, grad))


def test_an_input_that_was_written_to_meanwhile_is_another_tensor(device):
    block, x, grad = setup("identity", device)
    block.requires_grad_(False)

    def gradient(doubled):
        features = x.features * 1
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            inner = block.first(x.with_features(features))
        return torch.autograd.grad(
            block.second(inner, x.with_features(doubled(features))).features, x.features, grad
        )

    assert_close(*gradient(lambda features: features.mul_(2)), *gradient(lambda features: features * 2))


@pytest.mark.parametrize("hooked", ["first", "second"])
def test_a_hook_on_a_node_sees_the_nodes_own_gradients(device, hooked):
    block, x, grad = setup("identity", device)

    def gradient(**options):
        inner = block.first(x)
        out = block.second(inner, x).features
        node = (inner.features if hooked == "first" else out).grad_fn
        node.register_hook(lambda grads, _: tuple(None if each is None else 2 * each for each in grads))
        return torch.autograd.grad(out, x.features, grad, **options)[0]

    assert_close(gradient(), gradient(retain_graph=True))


@whole_graphs
@pytest.mark.parametrize("compiled_autograd", [False, True])
def test_a_compiler_may_trace_the_backward_pass_too(compiled_autograd):
    block, x, grad = setup("one layer", "cpu")
    torch.compiler.reset()
    with torch._dynamo.config.patch(compiled_autograd=compiled_autograd):
        torch.compile(lambda: block(x).features.backward(grad), backend="aot_eager")()
    assert_close(x.features.grad, by_autograd(block, x, grad))

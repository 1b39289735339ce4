"""Second derivatives, forward mode and torch.func, against finite differences and dense convolution."""

import copy

import networks
import pytest
import torch
from networks import NETWORKS, trained
from sites import line, random_tensor
from tolerance import assert_close
from torch.autograd import forward_ad

import sparsepool as sp
import sparsepool.functional as SF
from sparsepool.compat import spconv


def with_repeats(x, weight):
    layer = spconv.SubMConv2d(4, 4, 3, bias=False)
    tensor = spconv.SparseConvTensor(x.features, torch.cat([x.coords[3:], x.coords[-3:]]), [4, 4], 2)
    return torch.func.functional_call(layer, {"weight": weight}, tensor)


def block(training):
    def run(x, weight):
        layers = sp.nn.ConvBlock(sp.nn.SubmanifoldConv2d(4, 4, 3, bias=False), sp.nn.BatchNorm(4))
        parameters = {"conv.weight": weight, "norm.state.weight": weight[:, 0, 0, 0] + 2}
        return torch.func.functional_call(layers.double().train(training), parameters, (x, x))

    return run


# Each takes a tensor of 4 channels and a weight [4, 3, 3, 4].
LAYERS = {
    "submanifold": lambda x, weight: SF.submanifold_conv(x, weight, weight[:, 0, 0, 0]),
    "even": lambda x, weight: SF.submanifold_conv(x, weight[:, 1:, 1:]),
    "there and back": lambda x, weight: SF.inverse_conv(SF.conv(x, weight, None, 2, 1), weight),
    "transposed": lambda x, weight: SF.conv_transpose(x, weight[:, 1:, 1:], stride=2),
    "onto itself": lambda x, weight: SF.conv_transpose(x, weight, padding=1, target=x),
    "groups": lambda x, weight: SF.submanifold_conv(x, weight[..., :2], groups=2),
    "depthwise": lambda x, weight: SF.conv(x, weight[..., :1], None, 2, 1, groups=4),
    "repeats": with_repeats,
    "max": lambda x, _: SF.unpool(SF.max_pool(x, 3, 2, 1)),
    "mean": lambda x, _: SF.avg_pool(x, 2),
    "norm": lambda x, weight: SF.batch_norm(x, None, None, weight[:, 0, 0, 0], training=True),
    "block": block(True),
    "frozen block": block(False),
    "interpolate": lambda x, weight: SF.interpolate(x, weight.view(-1, 2)[:9] + 2, x.coords[:9, 0]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_second_derivatives_match_finite_differences(name):
    x = random_tensor(14, 4, (4, 4), dtype=torch.float64)

    def run(features, weight):
        out = LAYERS[name](x.with_features(features), weight)
        return getattr(out, "features", out).square()

    inputs = x.features, torch.randn(4, 3, 3, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)


def penalty_gradients(net, first, *others):
    first = first.detach().requires_grad_()
    (slope,) = torch.autograd.grad(net(first, *others).sin().sum(), first, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), [first, *net.parameters()])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", NETWORKS)
def test_a_gradient_penalty_through_the_kernels_is_that_of_float64(device, kind, training):
    net, (first, *others) = trained(kind, device).train(training), kind.inputs(100, device)
    expected = penalty_gradients(copy.deepcopy(net).double(), first.double(), *others)
    actual = penalty_gradients(net, first, *others)
    assert_close(*(torch.cat([grad.flatten() for grad in grads]) for grads in (actual, expected)))


def test_a_penalty_on_a_plain_sum_reaches_the_weight(device):
    x, weight = line([1, 2, 4], device), torch.ones(1, 3, 1, device=device, requires_grad=True)
    score = SF.submanifold_conv(x.with_features(x.features.requires_grad_()), weight).features.sum()
    (slope,) = torch.autograd.grad(score, x.features, create_graph=True)
    assert torch.autograd.grad(score + slope.square().sum(), weight)[0].flatten().tolist() == [13, 21, 16]


def test_an_eikonal_loss_reaches_the_features(device):
    x, point = line([0, 3], device), torch.ones(1, 1, device=device, requires_grad=True)
    distance = SF.interpolate(x.with_features(x.features.requires_grad_()), point).sum()
    (slope,) = torch.autograd.grad(distance, point, create_graph=True)
    (distance + (slope - 1).square().sum()).backward()
    assert x.features.grad.flatten().tolist() == [0.5 - 4, 0.5 + 4]


@pytest.mark.skipif(torch.__version__ < "2.11", reason="torch.func raises errors of its own there")
@pytest.mark.parametrize("kind", NETWORKS)
def test_forward_mode_and_torch_func_agree_with_backward(device, kind):
    net, (first, *others) = trained(kind, device).eval(), kind.inputs(60, device)
    direction = torch.randn_like(first)

    def loss(features):
        return net(features, *others).sin().sum()

    (expected,) = torch.autograd.grad(loss(first.requires_grad_()), first)
    first = first.detach()
    assert_close(torch.func.grad(loss)(first), expected)
    with torch.no_grad(), forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(loss(forward_ad.make_dual(first, direction))).tangent
    for slope in tangent, torch.func.jvp(loss, (first,), (direction,))[1]:
        terms = expected * direction
        assert abs(slope - terms.sum()) <= 1e-5 * terms.abs().sum()


def test_vmap_runs_over_features_and_the_sites_serve_afterwards(device):
    net, x = networks.Layers().to(device).eval(), random_tensor(60, 3, (16, 16), device)
    batch = torch.randn(2, 60, 3, device=device)
    actual = torch.func.vmap(lambda features: net(x.with_features(features)).features)(batch)
    assert_close(actual, torch.stack([net(x.with_features(features)).features for features in batch]))


@pytest.mark.parametrize("fused", [False, True])
def test_statistics_that_move_before_backward_leave_the_gradient_alone(device, fused):
    norm, x = sp.nn.BatchNorm(1, eps=0, device=device).eval(), line([1, 2, 4], device)
    conv = sp.nn.SubmanifoldConv1d(1, 1, 1, bias=False, device=device)
    torch.nn.init.ones_(conv.weight)
    norm.running_var.fill_(4)
    x.features.requires_grad_()
    total = (sp.nn.ConvBlock(conv, norm) if fused else norm)(x).features.sum()
    norm.running_var.fill_(100)
    norm.train()(x)
    assert [grad.flatten().tolist() for grad in torch.autograd.grad(total, [x.features, norm.weight])] == [
        [0.5] * 3,
        [3.5],
    ]

"""Each argument of each public call is swapped in turn for values that it was not made for.

The call must work or raise a ValueError or TypeError of ours. The operators' own tests check the wording.
"""

import functools
import math
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch

import sparsepool as sp
import sparsepool.functional as SF
from sparsepool.compat import mmcv, spconv, weights
from sparsepool.kernels import backends

PACKAGE = str(Path(sp.__file__).parent)
ANYTHING = [None, "mean", "", object(), {}, [], [None], [1, 2, 3, 4, 5], 1j]
NUMBERS = [0, -1, 1.5, math.nan, math.inf, 1e39, 2**31, 2**64, 10**400, True, np.int8(2), np.float32(2)]


def coords():
    return torch.tensor([[0, 0, 0], [0, 1, 2], [1, 3, 3], [1, 2, 3]])


def sparse(features=None):
    return sp.SparseTensor(floats(4, 2) if features is None else features, coords(), (4, 4))


def floats(*shape):
    return torch.rand(shape, requires_grad=True)


def pooled():
    return SF.sum_pool(sparse(), 2)


def layer(kind, *inputs):
    """A call that builds a layer from its arguments, and runs it."""
    return lambda **arguments: kind(**arguments)(*(make() for make in inputs))


def labels():
    return torch.tensor([0, 1, 1, 0])


def calls():
    x, weight, bias, vector = sparse(), floats(2, 2, 2, 2), floats(2), torch.ones(2)
    window = {"kernel_size": 2, "stride": 2, "padding": 0, "dilation": 1}
    spacing = {"stride": 2, "padding": 0, "dilation": 1}
    conv = {"x": x, "weight": weight, "bias": bias, "groups": 1}
    channels = {"in_channels": 2, "out_channels": 2, "kernel_size": 2, "groups": 1}
    grid = {"features": floats(4, 2), "coords": coords(), "spatial_shape": (4, 4), "batch_size": 2}
    focal = {"gamma": 2.0, "alpha": 0.25, "weight": vector, "reduction": "mean"}
    lrn = {"size": 3, "alpha": 1e-4, "beta": 0.75, "k": 1.0, "dim": 1}
    norm = {"eps": 1e-5, "momentum": 0.1}
    points = {"points": floats(4, 2), "batch": labels()}
    table = sp.rules.active_pooling_table(coords())
    block = sp.nn.ConvBlock(sp.nn.SubmanifoldConv2d(2, 2, 3), sp.nn.BatchNorm(2))
    cube = sp.SparseTensor.from_dense(floats(1, 2, 2, 2, 2).detach())
    theirs = {"weight": floats(4, 2, 2), "layer": sp.nn.Conv2d(2, 2, 2)}
    return {
        "SparseTensor": (sp.SparseTensor, grid),
        "with_features": (x.with_features, {"features": floats(4, 2)}),
        "dense": (lambda features: sparse(features).dense(), {"features": floats(4, 2)}),
        "from_dense": (sp.SparseTensor.from_dense, {"t": floats(1, 2, 3)}),
        "cat": (lambda y: sp.cat([x, y]), {"y": x}),
        "collate": (lambda y: sp.collate([x, y]), {"y": x}),
        "cat list": (sp.cat, {"tensors": [x]}),
        "collate list": (sp.collate, {"tensors": [x]}),
        "coalesce": (sp.coalesce, {**grid, "reduce": "max"}),
        "voxelize": (
            sp.voxelize,
            {**points, "features": floats(4, 2), "voxel_size": 0.5, "labels": labels(), "ignore_index": -1},
        ),
        "active_pooling_table": (sp.rules.active_pooling_table, {"coords": coords(), "batch_size": 2}),
        "submanifold": (
            lambda **given: sp.rules.submanifold(**given).pairs(),
            {"coords": coords(), "kernel_size": 3, "dilation": 1},
        ),
        "convolution": (
            lambda **given: sp.rules.convolution(**given).pairs(),
            {"coords": coords().numpy(), "spatial_shape": (4, 4), **window},
        ),
        "submanifold_conv": (SF.submanifold_conv, {**conv, "dilation": 1}),
        "conv": (SF.conv, {**conv, **spacing}),
        "depthwise": (SF.conv, {**conv, "weight": floats(2, 2, 2, 1), "groups": 2}),
        "inverse_conv": (SF.inverse_conv, {**conv, "x": pooled()}),
        "conv_transpose": (SF.conv_transpose, {**conv, **spacing, "output_padding": 0}),
        "conv_transpose onto": (SF.conv_transpose, {**conv, **spacing, "target": x}),
        "max_pool": (SF.max_pool, {"x": x, **window}),
        "avg_pool": (SF.avg_pool, {"x": x, **window}),
        "unpool": (SF.unpool, {"x": pooled()}),
        "prune": (SF.prune, {"x": x, "keep": labels().bool()}),
        "union": (SF.union, {"x": x, "y": x}),
        "interpolate": (SF.interpolate, {"x": x, **points}),
        "active_pooling": (SF.active_pooling, {"features": x, "mode": "max"}),
        "active_pooling by table": (SF.active_pooling, {"features": floats(4, 2), "table": table}),
        "broadcast": (SF.broadcast, {"pooled": floats(2, 3), "x": x}),
        "batch_norm": (
            functools.partial(SF.batch_norm, training=True),
            {"x": x, "running_mean": vector * 0, "running_var": vector * 1, "weight": bias, "bias": bias}
            | norm,
        ),
        "local_response_norm": (SF.local_response_norm, {"x": floats(2, 3, 2), **lrn}),
        "softmax_focal_loss": (
            SF.softmax_focal_loss,
            {"logits": floats(4, 2), "target": labels(), "ignore_index": -100, **focal},
        ),
        "sigmoid_focal_loss": (
            SF.sigmoid_focal_loss,
            {"inputs": floats(4), "targets": labels().float(), "alpha": 0.25, "gamma": 2.0},
        ),
        "psa_mask": (SF.psa_mask, {"x": floats(1, 9, 2, 2), "mode": "collect", "mask_size": 3}),
        "SubmanifoldConv": (layer(sp.nn.SubmanifoldConv2d, sparse), {**channels, "dilation": 1}),
        "Conv": (layer(sp.nn.Conv2d, sparse), {**channels, **spacing, "dtype": torch.float32}),
        "spconv.SparseConv": (spconv.SparseConv2d, {**channels, **spacing}),
        "spconv.SparseMaxPool": (spconv.SparseMaxPool2d, window),
        "spconv call": (
            lambda **parts: spconv.SubMConv2d(2, 2, 3)(
                spconv.SparseConvTensor(**parts, spatial_shape=(4, 4), batch_size=2)
            ),
            {"features": floats(4, 2), "indices": coords()},
        ),
        "InverseConv": (layer(sp.nn.InverseConv2d, pooled), channels),
        "ConvTranspose": (layer(sp.nn.ConvTranspose2d, sparse), {**channels, **spacing, "output_padding": 0}),
        "SumPool": (layer(sp.nn.SumPool2d, sparse), window),
        "ActivePooling": (layer(sp.nn.ActivePooling, sparse), {"mode": "sum"}),
        "BatchNorm": (layer(sp.nn.BatchNorm, sparse), {"channels": 2, **norm, "dtype": torch.float32}),
        "LocalResponseNorm": (layer(sp.nn.LocalResponseNorm, sparse), lrn),
        "FocalLoss": (layer(sp.nn.FocalLoss, sparse, labels), focal),
        "ConvBlock": (layer(sp.nn.ConvBlock, sparse), {"conv": block.conv, "norm": block.norm}),
        "ConvBlock call": (block, {"x": x, "residual": x}),
        "Sequential call": (sp.nn.Sequential(block.conv, block.norm, torch.nn.ReLU()), {"x": x}),
        "convert": (sp.nn.SyncBatchNorm.convert, {"model": sp.nn.BatchNorm(2)}),
        "UNet": (
            sp.models.UNet,
            {"in_channels": 2, "classes": 2, "widths": (2, 2), "depths": (1, 1), "stem_kernel": 3},
        ),
        "UNet call": (sp.models.UNet(2, 2, (2, 2), (1, 1)), {"x": cube}),
        "mmcv.SyncBatchNorm": (layer(mmcv.SyncBatchNorm, sparse), {"num_features": 2, **norm}),
        "mmcv.SoftmaxFocalLoss": (layer(mmcv.SoftmaxFocalLoss, sparse, labels), focal),
        "weights.from_minkowski": (weights.from_minkowski, theirs),
        "weights.convert": (
            weights.convert,
            {"state_dict": {"kernel": theirs["weight"]}, "model": theirs["layer"]}
            | {"converter": weights.from_minkowski},
        ),
    }


def unlike(tensor):
    """Tensors and arrays that differ from a good one in one way."""
    good = torch.as_tensor(tensor).detach()
    yield from (good[None], good[0], good[:0], good[..., :0], good[..., :1], good.flatten()[0])
    yield from (good.to("meta"), good.to_sparse(), good.flip(0).numpy()[::-1], good.tolist())
    yield from (good.numpy().astype(kind) for kind in (object, str, ">i2"))
    for dtype in torch.bool, torch.uint8, torch.uint16, torch.int64, torch.float8_e5m2, torch.complex64:
        yield good.to(dtype)
    yield from (good.half(), good.double(), good * math.nan, good * -1, good + 2**40)


def strangers(good):
    yield from ANYTHING
    yield from NUMBERS
    yield from (torch.tensor(2), torch.ones(2), np.array([2, 2]), np.array([]), torch.int32, sparse())
    if isinstance(good, sp.SparseTensor):
        yield good.features
        yield sp.SparseTensor(floats(0, 2), coords()[:0])
        yield sp.SparseTensor(floats(2, 2), torch.tensor([[0, -(2**31), 0], [0, 2**31 - 1, 0]]))
        yield sp.SparseTensor(floats(1, 2), torch.tensor([[0, 0, 0, 0]]))
        yield from (good.to(kind) for kind in (torch.int64, torch.bool, torch.half, torch.double))
        yield from (good.with_features(good.features[:, :count]) for count in (0, 1))
    elif isinstance(good, torch.Tensor | np.ndarray):
        yield from unlike(good)


def run(call, arguments):
    """The call's floating-point result, if it has one, after a backward pass."""
    out = call(**arguments)
    out = getattr(out, "tensor", out)
    out = getattr(out, "features", out)
    if not isinstance(out, torch.Tensor):
        return None
    if out.requires_grad:
        out.sum().backward(retain_graph=True)
    return out


def is_ours(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return frame.filename.startswith(PACKAGE) and frame.line.startswith("raise")


@pytest.mark.parametrize("portable", [False, True], ids=["cpu", "portable"])
@pytest.mark.parametrize("name", calls())
def test_a_strange_argument_works_or_is_refused_and_does_no_harm(name, portable):
    with backends.switched(portable=portable):
        call, good = calls()[name]
        torch.manual_seed(0)
        before = run(call, good)
        for argument in good:
            for value in strangers(good[argument]):
                try:
                    run(call, good | {argument: value})
                except (TypeError, ValueError) as error:
                    assert is_ours(error), f"{argument}={value!r}"
        torch.manual_seed(0)
        torch.testing.assert_close(run(call, good), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("cat", "y"),
        ("collate", "y"),
        ("union", "y"),
        ("conv_transpose onto", "target"),
        ("ConvBlock call", "residual"),
    ],
)
def test_sparse_tensors_on_two_devices_are_refused(name, argument):
    call, good = calls()[name]
    with pytest.raises(ValueError, match="meta"):
        call(**good | {argument: good[argument].to("meta")})


WIDE = torch.empty(0, 2**31)
NO_ROWS = torch.empty(0, 2, dtype=torch.int32)


@pytest.mark.parametrize(
    "call",
    [
        lambda: sp.SparseTensor(WIDE, NO_ROWS),
        lambda: sp.coalesce(WIDE, NO_ROWS),
        lambda: sp.voxelize(torch.empty(0, 3), WIDE, 1),
        lambda: SF.active_pooling(WIDE, NO_ROWS),
        lambda: SF.broadcast(torch.ones(1, 1).expand(2, 2**31), sparse()),
        lambda: SF.batch_norm(WIDE, None, None, training=True),
        lambda: SF.local_response_norm(torch.ones(1, 1).expand(1, 2**31), 3),
        lambda: SF.softmax_focal_loss(WIDE, labels()[:0]),
        lambda: SF.conv(sparse(), torch.ones(1, 1, 1, 2).expand(2**31, 1, 1, 2)),
    ],
)
def test_too_many_channels_are_refused(call):
    with pytest.raises(ValueError, match=r"under 2\^31"):
        call()


def test_too_many_samples_are_refused():
    x = sp.SparseTensor(floats(0, 1), NO_ROWS, batch_size=2**31 - 1)
    with pytest.raises(ValueError, match="joined batch_size"):
        sp.collate([x, x])


@pytest.mark.parametrize(
    "call",
    [
        lambda: sp.nn.SubmanifoldConv3d(1, 1, 101),
        lambda: sp.nn.InverseConv3d(1, 1, 101),
        lambda: sp.nn.MaxPool3d(101),
        lambda: sp.rules.convolution(np.zeros((1, 4), int), 101),
        lambda: SF.conv(
            sp.SparseTensor.from_dense(torch.ones(1, 1, 1, 1, 1)), torch.ones(1, 101, 101, 101, 1)
        ),
    ],
)
def test_a_huge_kernel_is_refused(call):
    with pytest.raises(ValueError, match="1030301 offsets"):
        call()


def test_narrow_numpy_integers_do_not_overflow():
    x, two = sparse(floats(4, 256)), np.int8(2)
    layer = sp.nn.SubmanifoldConv2d(256, 256, np.int8(3), groups=two)
    expected = SF.submanifold_conv(x, layer.weight, layer.bias, groups=2).features
    assert torch.equal(layer(x).features, expected)
    assert torch.equal(SF.submanifold_conv(x, layer.weight, layer.bias, groups=two).features, expected)
    assert spconv.SubMConv2d(256, 256, 3, groups=two).weight.shape == layer.weight.shape


def test_the_greatest_gamma_has_finite_gradients(device):
    logits = torch.linspace(-120, 120, 2000, device=device).view(-1, 2).flip(0).requires_grad_()
    classes = torch.arange(1000, device=device) % 2
    for loss, target in (
        (SF.softmax_focal_loss, classes),
        (SF.sigmoid_focal_loss, torch.rand_like(logits).round()),
    ):
        for scale in 1, torch.tensor([1, -1], device=device):
            assert (
                torch.autograd.grad(loss(logits * scale, target, gamma=1e6).sum(), logits)[0].isfinite().all()
            )
        with pytest.raises(ValueError, match="gamma"):
            loss(logits, target, gamma=1e39)

"""The converters: against spconv itself, and against the other libraries' rules, written out site by site."""

import itertools
import math

import pytest
import torch
from sites import random_tensor
from spconv_cases import in_site_order
from tolerance import assert_close

import sparsepool as sp
from sparsepool.compat import minkowski, weights

SHAPE = (6, 7, 8)


def first_axis_fastest(ranges):
    return [cell[::-1] for cell in itertools.product(*ranges[::-1])]


def minkowski_offsets(size):
    """`coordinate_at` in src/kernel_region.hpp: an odd size is centred, an even one starts at the site."""
    return first_axis_fastest([range(-(k // 2), k // 2 + 1) if k % 2 else range(k) for k in size])


def torchsparse_offsets(size):
    """`get_kernel_offsets` in torchsparse/nn/utils/kernel.py: the order depends on the kernel's volume."""
    ranges = [range(-((k - 1) // 2), k // 2 + 1) for k in size]
    return first_axis_fastest(ranges) if math.prod(size) % 2 else list(itertools.product(*ranges))


def sparseconvnet_offsets(size):
    """`RectangularRegion::offset` in SCN/Metadata: the last axis is the fastest."""
    return list(itertools.product(*[range(-(k // 2), k // 2 + 1) if k % 2 else range(k) for k in size]))


LIBRARIES = {
    "minkowski": (weights.from_minkowski, minkowski_offsets),
    "torchsparse": (weights.from_torchsparse, torchsparse_offsets),
    "sparseconvnet": (weights.from_sparseconvnet, sparseconvnet_offsets),
}


def by_offsets(x, y, matrices, offsets, stride=1, transposed=False):
    """All three take matrix k between a coarse site and the fine one at offset k, in either direction."""
    fine, coarse = (y, x) if transposed else (x, y)
    out = torch.zeros(len(y.coords), matrices.shape[-1], dtype=torch.float64)
    for matrix, offset in zip(matrices.double(), offsets, strict=True):
        cells = coarse.coords * torch.tensor([1, stride, stride, stride]) + torch.tensor([0, *offset])
        meets = (cells[:, None] == fine.coords).all(-1).double()
        out += (meets.T if transposed else meets) @ x.features.double() @ matrix
    return out


def loaded(layer, converter, weight):
    layer.load_state_dict({"weight": converter(weight, layer)})
    return layer


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("size", [(1, 1, 1), (3, 3, 3), (3, 1, 5)])
def test_submanifold(library, size):
    (converter, offsets), x = LIBRARIES[library], random_tensor(200, 3, SHAPE)
    matrices = torch.randn(math.prod(size), 3, 4)
    y = loaded(sp.nn.SubmanifoldConv3d(3, 4, size, bias=False), converter, matrices.squeeze(0))(x)
    assert_close(y.features, by_offsets(x, y, matrices, offsets(size)))


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("size", [(2, 2, 2), (3, 3, 3), (2, 3, 1)])
def test_down_and_up(library, size):
    (converter, offsets), x = LIBRARIES[library], random_tensor(200, 3, SHAPE)
    down, up = torch.randn(math.prod(size), 3, 4), torch.randn(math.prod(size), 4, 5)
    padding = [(k - 1) // 2 for k in size]
    y = loaded(sp.nn.Conv3d(3, 4, size, 2, padding, bias=False), converter, down)(x)
    assert_close(y.features, by_offsets(x, y, down, offsets(size), 2))
    for layer in (
        sp.nn.InverseConv3d(4, 5, size, bias=False),
        sp.nn.ConvTranspose3d(4, 5, size, 2, padding, bias=False),
    ):
        z = loaded(layer, converter, up)(y)
        assert_close(z.features, by_offsets(y, z, up, offsets(size), 2, transposed=True))


def test_minkowskis_channelwise_convolution():
    x, kernel = random_tensor(200, 4, SHAPE), torch.randn(15, 4)
    y = loaded(
        sp.nn.SubmanifoldConv3d(4, 4, (3, 1, 5), groups=4, bias=False), weights.from_minkowski, kernel
    )(x)
    assert_close(y.features, by_offsets(x, y, kernel.diag_embed(), minkowski_offsets((3, 1, 5))))


def test_sparseconvnets_groups():
    x, weight = random_tensor(200, 4, SHAPE), torch.randn(27, 2, 2, 3)
    y = loaded(sp.nn.SubmanifoldConv3d(4, 6, 3, groups=2, bias=False), weights.from_sparseconvnet, weight)(x)
    matrices = torch.stack([torch.block_diag(*blocks) for blocks in weight])
    assert_close(y.features, by_offsets(x, y, matrices, sparseconvnet_offsets((3, 3, 3))))


def test_spconv_checkpoint_runs_on_our_layers(oracle):
    theirs = oracle.SparseSequential(
        oracle.SubMConv3d(3, 4, (3, 1, 3)),
        torch.nn.BatchNorm1d(4),
        oracle.SubMConv3d(4, 5, 1),
        oracle.SparseConv3d(5, 6, 3, 2, 1, indice_key="a"),
        oracle.SparseConv3d(6, 7, 1),
        oracle.SparseInverseConv3d(7, 3, 3, "a"),
        oracle.SparseConv3d(3, 4, 1, 2),
        oracle.SparseConvTranspose3d(4, 5, 1),
        oracle.SparseConvTranspose3d(5, 2, 2, 2),
    )
    ours = sp.nn.Sequential(
        sp.nn.SubmanifoldConv3d(3, 4, (3, 1, 3)),
        sp.nn.BatchNorm(4),
        sp.nn.SubmanifoldConv3d(4, 5, 1),
        sp.nn.Conv3d(5, 6, 3, 2, 1),
        sp.nn.Conv3d(6, 7, 1),
        sp.nn.InverseConv3d(7, 3, 3),
        sp.nn.Conv3d(3, 4, 1, 2),
        sp.nn.ConvTranspose3d(4, 5, 1),
        sp.nn.ConvTranspose3d(5, 2, 2, 2),
    )
    ours.load_state_dict(weights.convert(theirs.state_dict(), ours, weights.from_spconv))
    x = random_tensor(200, 3, SHAPE)
    y, (sites, expected) = (
        ours(x),
        in_site_order(theirs(oracle.SparseConvTensor(x.features, x.coords, SHAPE, 2))),
    )
    assert y.coords.tolist() == sites
    assert_close(y.features, expected)


def test_spconvs_older_layouts():
    layer = sp.nn.Conv2d(3, 4, (2, 5))
    for layout, order in ("RSKC", (1, 2, 0, 3)), ("RSCK", (1, 2, 3, 0)):
        assert torch.equal(
            weights.from_spconv(layer.weight.permute(order), layer, layout=layout), layer.weight
        )
    memory, layer = torch.arange(6.0), sp.nn.SubmanifoldConv1d(2, 3, 1)
    for layout, shape in ("KRSC", (3, 1, 2)), ("RSKC", (1, 3, 2)), ("RSCK", (1, 2, 3)):
        weight = weights.from_spconv(memory.view(shape), layer, layout=layout)
        assert weight[:, 0].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_minkowski_checkpoint_has_its_keys_renamed():
    model = sp.nn.Sequential(sp.nn.SubmanifoldConv1d(2, 3, 1), sp.nn.BatchNorm(3))
    model.add_module("bn", torch.nn.BatchNorm1d(3))
    norm = {key: value + 2 for key, value in torch.nn.BatchNorm1d(3).state_dict().items()}
    checkpoint = {"0.kernel": torch.randn(2, 3), "0.bias": torch.randn(1, 3)}
    checkpoint |= {f"{name}.bn.{key}": value for name in ("1", "bn") for key, value in norm.items()}
    keys = list(checkpoint)
    model.load_state_dict(weights.convert(checkpoint, model, weights.from_minkowski), strict=True)
    assert torch.equal(model[0].weight[:, 0].T, checkpoint["0.kernel"])
    assert torch.equal(model[0].bias, checkpoint["0.bias"][0])
    assert model[1].running_var.tolist() == model.bn.running_var.tolist() == [3, 3, 3]
    assert list(checkpoint) == keys


@pytest.mark.parametrize(
    ("converter", "shape", "layer", "message"),
    [
        (
            weights.from_spconv,
            (3, 2, 4),
            sp.nn.Conv1d(2, 4, 3),
            r"0.weight: weight is \[3, 2, 4\]; expected \[4, 3, 2\]",
        ),
        (weights.from_minkowski, (3, 4, 2), sp.nn.Conv1d(2, 4, 3), r"expected \[3, 2, 4\]"),
        (weights.from_minkowski, (3, 2, 4), sp.nn.Conv1d(4, 4, 3, groups=2), "2 groups"),
        (weights.from_minkowski, (4, 1, 1), sp.nn.SubmanifoldConv1d(1, 1, 4), "starts 0 cells before"),
        (weights.from_sparseconvnet, (2, 1, 1), sp.nn.SubmanifoldConv1d(1, 1, 2), "starts 1 cells before"),
        (weights.from_torchsparse, (9, 1, 1), sp.nn.Conv2d(1, 1, 3), "2 axes"),
    ],
)
def test_what_cannot_be_converted_is_refused(converter, shape, layer, message):
    with pytest.raises(ValueError, match=message):
        weights.convert({"0.weight": torch.zeros(shape)}, sp.nn.Sequential(layer), converter)


def test_layer_must_be_ours():
    with pytest.raises(TypeError, match="layer is a Conv3d; expected a convolution of sparsepool"):
        weights.from_minkowski(torch.zeros(27, 1, 1), torch.nn.Conv3d(1, 1, 3))


@pytest.mark.parametrize("options", [{"kernel_size": 2}, {"kernel_size": 3, "dilation": 2}])
def test_torchsparses_changed_layers_need_the_release(options):
    layer = sp.nn.SubmanifoldConv3d(3, 4, **options)
    kernel = torch.randn(options["kernel_size"] ** 3, 3, 4)
    with pytest.raises(ValueError, match="before_2_1"):
        weights.from_torchsparse(kernel, layer)
    assert torch.equal(weights.from_torchsparse(kernel, layer, before_2_1=True)[:, 0, 0, 0], kernel[0].T)


def test_minkowskis_wrapped_layers_lose_their_inner_names():
    theirs = torch.nn.Sequential(
        minkowski.MinkowskiInstanceNorm(3), minkowski.MinkowskiLinear(3, 4), minkowski.MinkowskiPReLU(4, 0.7)
    )
    ours = sp.nn.Sequential(sp.nn.InstanceNorm(3, 1e-8), torch.nn.Linear(3, 4), torch.nn.PReLU(4))
    ours.load_state_dict(weights.convert(theirs.state_dict(), ours, weights.from_minkowski))
    x = random_tensor(50, 3, SHAPE).to(torch.float32)
    assert_close(ours(x).features, theirs(minkowski.SparseTensor(x.features, x.coords)).F)

"""The stand-in against spconv itself, from spconv's own checkpoints."""

import copy
import inspect
import math

import pytest
import torch
from spconv_cases import assert_same_tensor, detection_backbone, in_site_order, random_chain, random_indices
from tolerance import assert_close

from benchmarks import spconv_unet
from sparsepool.compat import spconv

SEEDS = range(24)


def run(lib, network, features, indices, shape):
    """The output in the order of its sites, and the gradients of a fixed loss."""
    weight = next(network.parameters())
    features = features.to(weight, copy=True).requires_grad_()
    y = network(lib.SparseConvTensor(features, indices.to(weight.device), shape, 2))
    out = y if isinstance(y, torch.Tensor) else in_site_order(y)[1]
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
    return y, torch.autograd.grad(out, [features, *network.parameters()], grad)


def chain_input(shape, repeats=0):
    indices = random_indices(math.prod(shape) // 2, shape, repeats)
    return torch.randn(len(indices), 3), indices, shape


@pytest.mark.parametrize("seed", SEEDS)
def test_random_chain_matches_spconv(device, oracle, seed):
    (theirs, shape), (ours, _) = random_chain(oracle, seed), random_chain(spconv, seed)
    ours.to(device).load_state_dict(theirs.state_dict(), strict=True)
    inputs = chain_input(shape)
    (y, grads), (expected, expected_grads) = run(spconv, ours, *inputs), run(oracle, theirs, *inputs)
    assert_same_tensor(y, expected)
    # spconv sends a tied maximum's gradient to all that tie, and rows that only a bias reached do tie.
    if "SparseMaxPool" not in repr(list(ours)[1:]):
        for grad, expected_grad in zip(grads, expected_grads, strict=True):
            assert_close(grad, expected_grad)


@pytest.mark.parametrize("repeats", [0, 20])
@pytest.mark.parametrize("seed", SEEDS[:12])
def test_random_chain_matches_float64(device, seed, repeats):
    network, shape = random_chain(spconv, seed)
    inputs = chain_input(shape, repeats)
    expected, expected_grads = run(spconv, copy.deepcopy(network).double(), *inputs)
    y, grads = run(spconv, network.to(device), *inputs)
    assert_same_tensor(y, expected)
    for grad, expected_grad in zip(grads, expected_grads, strict=True):
        assert_close(grad, expected_grad)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("reference", ["spconv", "float64"])
def test_detection_backbone(device, request, reference, training):
    lib = request.getfixturevalue("oracle") if reference == "spconv" else spconv
    dtype = torch.float32 if reference == "spconv" else torch.float64
    theirs, ours = (
        detection_backbone(lib).to(dtype).train(training),
        detection_backbone(spconv).train(training),
    )
    ours.to(device).load_state_dict(theirs.state_dict(), strict=True)
    shape = [41, 24, 16]
    features, indices = torch.randn(300, 4), random_indices(300, shape)
    with torch.set_grad_enabled(training):
        grid = ours(spconv.SparseConvTensor(features.to(device), indices.to(device), shape, 2))
        expected = theirs(lib.SparseConvTensor(features.to(dtype), indices, shape, 2))
    assert grid.shape == (2, 128, 2, 3, 2)
    assert grid.is_contiguous()
    assert_close(grid, expected)
    for name, tensor in ours.state_dict().items():
        assert_close(tensor, theirs.state_dict()[name], torch.float32)


@pytest.mark.large
@pytest.mark.parametrize("reference", ["spconv", "float64"])
def test_unet(device, request, reference):
    lib = request.getfixturevalue("oracle") if reference == "spconv" else spconv
    dtype = torch.float32 if reference == "spconv" else torch.float64
    theirs, ours = spconv_unet.build(lib).to(dtype).eval(), spconv_unet.build(spconv).eval()
    for weight in theirs.parameters():
        if weight.dim() > 1:
            weight.data *= 2  # Or the signal would fade before it reached the deeper levels.
    ours.to(device).load_state_dict(theirs.state_dict(), strict=True)
    shape = [33, 18, 16]  # Odd sizes lose sites on the way down.
    features, indices = torch.randn(1500, 6), random_indices(1500, shape)
    with torch.inference_mode():
        logits = ours(features.to(device), indices.to(device), shape, 2)
        assert_close(logits, theirs(features.to(dtype), indices, shape, 2))


@pytest.mark.parametrize("repeats", [0, 30])
@pytest.mark.parametrize(
    "build",
    [
        lambda lib: [lib.SparseConv2d(3, 5, 1)],
        lambda lib: [lib.SubMConv2d(3, 5, 1, stride=2, padding=1)],
        lambda lib: [lib.SparseConvTranspose2d(3, 5, 1)],
        lambda lib: [lib.SparseConv2d(3, 5, 1, 2, indice_key="a"), lib.SparseInverseConv2d(5, 4, 1, "a")],
        lambda lib: [lib.SparseConvTranspose2d(3, 5, 1, 2)],
        lambda lib: [lib.SparseConv2d(3, 5, 3, 2, indice_key="a"), lib.SparseInverseConv2d(5, 4, 3, "a")],
        lambda lib: [lib.SparseMaxPool2d(2, indice_key="a"), lib.SparseInverseConv2d(3, 4, 2, "a")],
        lambda lib: [lib.conv.SparseConvolution(2, 3, 5, 3, 2, 1, output_padding=1, transposed=True)],
        lambda lib: [lib.SparseConv2d(3, 5, 2, 2, record_voxel_count=True)],
    ],
)
def test_size_1_kernels_and_repeats_match_spconv(device, oracle, build, repeats):
    theirs, ours = (lib.SparseSequential(*build(lib)) for lib in (oracle, spconv))
    ours.to(device).load_state_dict(theirs.state_dict(), strict=True)
    inputs = chain_input([11, 12], repeats)
    if hasattr(ours[0], "weight") and not ours[0].conv1x1:
        # spconv's CPU build sums a site's rows. Its GPU kernels, which trained the weights, take one.
        is_later = (inputs[1][:, None] == inputs[1]).all(2).tril(-1).any(1, keepdim=True)
        theirs.register_forward_pre_hook(
            lambda _, given: given[0].replace_feature(given[0].features * ~is_later)
        )
    (y, grads), (expected, expected_grads) = run(spconv, ours, *inputs), run(oracle, theirs, *inputs)
    assert_same_tensor(y, expected)
    for actual, wanted in zip([*grads, *ours.buffers()], [*expected_grads, *theirs.buffers()], strict=True):
        assert_close(actual, wanted, torch.float32)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensor_members_match_spconv(oracle):
    features, indices = torch.randn(50, 3), random_indices(40, [5, 6], repeats=10)
    x, theirs = (lib.SparseConvTensor(features, indices, (5, 6), 2) for lib in (spconv, oracle))
    assert {name for name in dir(theirs) if not name.startswith("_")} <= set(dir(x))
    assert (repr(x), x.spatial_size, x.spatial_shape) == (repr(theirs), theirs.spatial_size, [5, 6])
    assert torch.equal(x.dense(), theirs.dense())
    grid = theirs.dense(channels_first=False)
    assert torch.equal(x.dense(channels_first=False), grid)
    assert_same_tensor(spconv.SparseConvTensor.from_dense(grid), oracle.SparseConvTensor.from_dense(grid))
    other = torch.randn(30, 3), random_indices(30, [5, 6]), (5, 6), 2
    assert_same_tensor(
        spconv.functional.sparse_add(x, spconv.SparseConvTensor(*other)),
        oracle.functional.sparse_add(theirs, oracle.SparseConvTensor(*other)),
    )


def test_classes_take_spconvs_arguments(oracle):
    def classes(lib):
        bases = lib.conv.SparseConvolution, lib.pool.SparseMaxPool, lib.utils.PointToVoxel
        return {kind.__name__: kind for kind in [*vars(lib).values(), *bases] if isinstance(kind, type)}

    def arguments(kind):
        parameters = inspect.signature(kind.__init__).parameters.values()
        return [(p.name, p.default if p.name not in ("act_type", "device") else None) for p in parameters]

    ours = classes(spconv)
    for name, kind in classes(oracle).items():
        if kind.__module__.startswith("spconv"):
            assert arguments(ours[name]) == arguments(kind), name


def test_output_sizes_match_spconv(oracle):
    window = [20, 31], [3, 2], [2, 3], [1, 0], [2, 1]
    assert spconv.ops.get_conv_output_size(*window) == oracle.ops.get_conv_output_size(*window)
    assert spconv.ops.get_deconv_output_size(*window, [1, 2]) == oracle.ops.get_deconv_output_size(
        *window, [1, 2]
    )

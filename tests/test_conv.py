from itertools import combinations_with_replacement

import dense
import pytest
import torch
import torch.nn.functional as F
from sites import line, random_coords, random_tensor
from tolerance import assert_close

import sparsepool as sp
from sparsepool.kernels import backends, conv

# grid, kernel_size, stride, padding, dilation
GEOMETRIES = [
    ((200,), (4,), (3,), (2,), (2,)),
    ((13, 17), (1, 1), (2, 1), (0, 0), (1, 1)),
    ((13, 17), (2, 3), (2, 2), (1, 0), (1, 2)),
    ((6, 7, 8), (2, 2, 2), (2, 2, 2), (0, 0, 0), (1, 1, 1)),
    ((6, 7, 8), (3, 3, 3), (2, 2, 2), (1, 1, 1), (1, 1, 1)),
    ((6, 7, 8), (3, 1, 1), (2, 1, 1), (0, 0, 0), (1, 1, 1)),
    ((6, 7, 8), (5, 5, 5), (1, 2, 1), (2, 2, 2), (1, 1, 1)),
    ((4, 5, 4, 3), (3, 2, 3, 2), (1, 2, 2, 1), (1, 0, 1, 1), (1, 1, 1, 2)),
]
geometries = pytest.mark.parametrize("geometry", GEOMETRIES, ids=lambda g: "x".join(map(str, g[1])))
CUBE = ((6, 7, 8), (3, 3, 3), (2, 2, 2), (1, 1, 1), (1, 1, 1))
KINDS = ["submanifold", "strided", "inverse", "transposed"]
kinds = pytest.mark.parametrize("kind", KINDS)


def layer_and_dense_twin(kind, x, geometry, groups):
    """An input, and two functions of it, a weight and a bias: ours, and torch's on the dense grid."""
    shape, size, stride, padding, dilation = geometry
    if kind == "submanifold":
        spans = [(k - 1) * d for k, d in zip(size, dilation, strict=True)]
        same = [side for span in reversed(spans) for side in (span // 2, span - span // 2)]
        ones, zeros = [1] * len(size), [0] * len(size)
        return (
            x,
            lambda x, w, b: sp.functional.submanifold_conv(x, w, b, dilation, groups),
            lambda x, w: dense.conv(F.pad(x, same), w, ones, zeros, dilation, groups),
        )
    if kind == "strided":
        return (
            x,
            lambda x, w, b: sp.functional.conv(x, w, b, stride, padding, dilation, groups),
            lambda x, w: dense.conv(x, w, stride, padding, dilation, groups),
        )
    channels = x.features.shape[1]
    coarse = sp.functional.conv(x, x.features.new_ones((1, *size, channels)), None, stride, padding, dilation)
    coarse = coarse.with_features(torch.randn(len(coarse.coords), channels).to(x.features).requires_grad_())
    axes = zip(shape, size, stride, padding, dilation, strict=True)
    extra = [(cells + 2 * p - (k - 1) * d - 1) % s for cells, k, s, p, d in axes]
    layers = {
        "inverse": lambda x, w, b: sp.functional.inverse_conv(x, w, b, groups),
        "transposed": lambda x, w, b: sp.functional.conv_transpose(
            x, w, b, stride, padding, extra, groups, dilation
        ),
    }
    return (
        coarse,
        layers[kind],
        lambda x, w: dense.conv_transpose(x, w, shape, stride, padding, dilation, groups),
    )


def assert_matches_dense(
    kind, geometry, rows, in_channels, out_channels, device, dtype, groups=1, within=None
):
    x = random_tensor(rows, in_channels, geometry[0], device, dtype)
    x, layer, twin = layer_and_dense_twin(kind, x, geometry, groups)
    weight = torch.randn(out_channels, *geometry[1], in_channels // groups).to(device, dtype).requires_grad_()
    bias = torch.randn(out_channels).to(device, dtype).requires_grad_()
    y = layer(x, weight, bias)
    grad = torch.rand(y.features.shape).to(device, dtype)  # Of one sign, or a lone bias gradient may cancel.
    inputs = (x.features, weight, bias)

    features, exact_weight, exact_bias = exact_inputs = [dense.exact(tensor) for tensor in inputs]
    grid = twin(dense.scatter(features, x), exact_weight.movedim(-1, 1))
    expected = dense.gather(grid, y) + exact_bias
    assert y.features.dtype == dtype
    assert y.spatial_shape == grid.shape[2:]
    if kind in ("strided", "transposed"):
        assert y.coords.tolist() == (grid != 0).any(1).nonzero().tolist()
    assert_close(y.features, expected, within)
    expected_grads = torch.autograd.grad(expected, exact_inputs, grad.cpu().double())
    for actual, wanted in zip(torch.autograd.grad(y.features, inputs, grad), expected_grads, strict=True):
        assert_close(actual, wanted, within)


@kinds
@geometries
def test_conv_matches_dense(device, dtype, kind, geometry):
    assert_matches_dense(kind, geometry, 150, 20, 24, device, dtype)


@kinds
@pytest.mark.parametrize("channels", [(1, 1), (3, 100), (6, 20), (100, 3), (20, 6)], ids=str)
@pytest.mark.parametrize("rows", [0, 1, 129])
def test_odd_sizes_match_dense(device, dtype, kind, rows, channels):
    assert_matches_dense(kind, CUBE, rows, *channels, device, dtype)


WIDTHS = [
    (8, 40),
    (16, 16),
    (32, 32),
    (32, 64),
    (64, 96),
    (96, 96),
    (128, 96),
    (96, 128),
    (192, 256),
    (264, 392),
]


@pytest.mark.parametrize("channels", WIDTHS, ids=str)
@pytest.mark.parametrize("size", [1, 3])
def test_wide_layers_match_dense(device, dtype, size, channels):
    geometry = ((21, 22), (size, size), None, None, (1, 1))
    assert_matches_dense("submanifold", geometry, 333, *channels, device, dtype)


@pytest.mark.parametrize("size", [(5, 5, 5), (7, 7, 7), (1, 1, 1)], ids=str)
def test_stems_match_dense(device, dtype, size):
    assert_matches_dense("submanifold", ((9, 8, 7), size, None, None, (1, 1, 1)), 300, 6, 32, device, dtype)


@pytest.mark.large
@pytest.mark.parametrize("channels", [2, 16])
def test_the_largest_kernel_matches_dense(device, channels):
    geometry = ((40,), (32_768,), None, None, (1,))
    assert_matches_dense("submanifold", geometry, 20, channels, 2, device, torch.float16)


@kinds
def test_float64_matches_dense(device, kind):
    assert_matches_dense(kind, CUBE, 129, 3, 6, device, torch.float64)


@kinds
def test_groups_match_dense(device, dtype, kind):
    assert_matches_dense(kind, CUBE, 129, 6, 9, device, dtype, groups=3)


@pytest.mark.gpu
@geometries
@pytest.mark.parametrize("kind", ["strided", "inverse"])
@pytest.mark.parametrize("wgmma", [True, False])
def test_the_tiles_of_large_strided_layers_match_dense(monkeypatch, wgmma, kind, geometry):
    monkeypatch.setattr(conv, "_WORTH_OF_TILES", 0)
    with backends.switched(wgmma=wgmma):
        assert_matches_dense(kind, geometry, 150, 20, 24, "cuda", torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("channels", WIDTHS, ids=str)
@pytest.mark.parametrize("kind", ["submanifold", "inverse"])
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_mma_sync_matches_dense(half, kind, channels):
    with backends.switched(wgmma=False):
        assert_matches_dense(kind, GEOMETRIES[2], 333, *channels, "cuda", half)


@pytest.mark.gpu
@pytest.mark.parametrize("channels", WIDTHS, ids=str)
def test_tf32_has_the_precision_of_float16(allow_tf32, channels):
    allow_tf32(True)
    assert_matches_dense(
        "strided", GEOMETRIES[2], 333, *channels, "cuda", torch.float32, within=torch.float16
    )


def assert_matches_on_one_multiprocessor(rows, offsets, channels, dtype, wgmma, within=None):
    """There few rows get the tiles of a large layer: as wide as the output, and several to a block."""
    geometry = ((rows,), (offsets,), None, None, (1,))
    with backends.switched(multiprocessors=1, wgmma=wgmma):
        assert_matches_dense("submanifold", geometry, rows, *channels, "cuda", dtype, within=within)


@pytest.mark.gpu
@pytest.mark.parametrize("channels", list(combinations_with_replacement([32, 64, 96, 128], 2)), ids=str)
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_every_tile_of_wgmma_matches_dense(half, channels):
    assert_matches_on_one_multiprocessor(900, 7, channels, half, wgmma=True)


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [(32, 32), (64, 64), (96, 96), (128, 128)], ids=str)
@pytest.mark.parametrize("math", ["float16", "bfloat16", "float32", "tf32"])
def test_every_tile_of_mma_matches_dense(allow_tf32, math, channels):
    allow_tf32(math == "tf32")
    dtype, within = (torch.float32, torch.float16) if math == "tf32" else (getattr(torch, math), None)
    assert_matches_on_one_multiprocessor(300, 5, channels, dtype, wgmma=False, within=within)


def results(x, weight, grad):
    y = sp.functional.submanifold_conv(sp.SparseTensor(x.features, x.coords), weight).features
    return y, *torch.autograd.grad(y, (x.features, weight), grad)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize(
    "channels", [(6, 32), (32, 32), (64, 64), (128, 96), (128, 128), (256, 256)], ids=str
)
@pytest.mark.parametrize("rows", [9_000, 150_000])
@pytest.mark.parametrize("wgmma", [True, False])
def test_many_rows_match_the_portable_path(dtype, wgmma, rows, channels):
    side = round(rows ** (1 / 3) * 1.5)
    x = random_tensor(rows, channels[0], (side,) * 3, "cuda", dtype)
    weight = torch.randn(channels[1], 3, 3, 3, channels[0], device="cuda", dtype=dtype, requires_grad=True)
    grad = torch.randn(rows, channels[1], device="cuda", dtype=dtype)
    expected = results(x.to(torch.float64), weight.double(), grad.double())
    with backends.switched(wgmma=wgmma):
        for actual, wanted in zip(results(x, weight, grad), expected, strict=True):
            assert_close(actual, wanted)


@pytest.mark.large
def test_two_runs_give_the_same_bits(device, dtype):
    rows = 60_000 if device.type == "cuda" else 3_000
    x = random_tensor(rows, 40, (rows // 500, 30, 30), device, dtype)
    weight = torch.randn(24, 3, 3, 3, 40).to(device, dtype).requires_grad_()
    grad = torch.randn(rows, 24).to(device, dtype)
    assert all(map(torch.equal, results(x, weight, grad), results(x, weight, grad)))


def test_nan_stays_in_its_sample(device, dtype):
    x = random_tensor(400, 16, (6, 7, 8), device, dtype)
    poisoned = x.coords[:, 0] == 0
    x = x.with_features(x.features.masked_fill(poisoned[:, None], torch.nan))
    y = sp.nn.SubmanifoldConv3d(16, 16, 3, device=device, dtype=dtype)(x)
    assert torch.equal(y.features.isnan().any(1), poisoned)


def test_strided_views_give_the_same_result(device, dtype):
    x = random_tensor(129, 33, (6, 7, 8), device, dtype)
    weight = torch.randn(16, 8, 3, 3, 3).to(device, dtype).movedim(0, -1)
    bias = torch.randn(16).to(device, dtype)[::2]
    unaligned = x.features.flatten()[1 : 1 + 129 * 16].view(129, 16)
    for features in x.features[:, 1::2], unaligned:
        actual = sp.functional.submanifold_conv(x.with_features(features), weight, bias)
        copies = x.with_features(features.clone()), weight.contiguous(), bias.contiguous()
        assert torch.equal(actual.features, sp.functional.submanifold_conv(*copies).features)


def test_repeated_sites_taken_on_trust_do_no_harm(device, dtype):
    coords = random_coords(3, (2, 2, 2)).repeat(200, 1).to(device)
    x = sp.SparseTensor(torch.ones(600, 16, device=device, dtype=dtype), coords, (1, 1, 1), 1, check=False)
    layers = [
        sp.nn.SubmanifoldConv3d(16, 16, 3),
        sp.nn.Conv3d(16, 16, 3, 2, 1),
        sp.nn.InverseConv3d(16, 2, 3),
    ]
    y = sp.nn.Sequential(*layers).to(device, dtype)(x)
    y.features.sum().backward()
    assert y.features.shape == (600, 2)
    assert y.features.isfinite().all()


def test_transposed_conv_onto_a_target_keeps_its_rows_and_its_way_up(device):
    x = random_tensor(100, 3, (8, 8, 8), device)
    skip = sp.nn.Conv3d(3, 3, 2, 2, device=device)(x)
    coarse = sp.nn.Conv3d(3, 3, 2, 2, device=device)(skip)
    up = sp.nn.ConvTranspose3d(3, 5, 2, 2, device=device)
    y = up(coarse, target=skip)
    assert torch.equal(y.coords, skip.coords)
    assert_close(y.features, dense.gather(up(coarse).dense().cpu(), skip))
    inverse = sp.nn.InverseConv3d(5, 1, 2, device=device)
    assert torch.equal(inverse(y).coords, x.coords)
    with pytest.raises(ValueError, match="no strided layer"):
        inverse(up(coarse))


@pytest.mark.parametrize(
    "ours, theirs",
    [
        (sp.nn.Conv3d, torch.nn.Conv3d),
        (sp.nn.SubmanifoldConv3d, torch.nn.Conv3d),
        (sp.nn.ConvTranspose3d, torch.nn.ConvTranspose3d),
    ],
)
def test_initialisation_is_torchs(ours, theirs):
    assert ours(16, 64, 3).weight.std().item() == pytest.approx(
        theirs(16, 64, 3).weight.std().item(), rel=0.03
    )


def ones(*kernel, device):
    return torch.ones(1, *kernel, 1, device=device)


def test_size_one_kernel_reads_its_weight_as_out_by_in(device):
    weight = torch.tensor([[1.0, 2], [3, 4], [5, 6]], device=device)[:, None]
    for layer in sp.functional.submanifold_conv, sp.functional.conv, sp.functional.conv_transpose:
        assert layer(line([[1, 10]], device), weight).features.tolist() == [[21, 43, 65]]


def test_size_one_kernel_keeps_its_stride(device):
    y = sp.functional.conv(line([1, 2, 3, 4], device), ones(1, device=device), stride=2)
    assert (y.coords.tolist(), y.features.tolist()) == ([[0, 0], [0, 1]], [[1], [3]])


def test_dilation_reaches_the_kernel(device):
    y = sp.functional.submanifold_conv(line([1, 2, 4], device), ones(3, device=device), dilation=2)
    assert y.features.flatten().tolist() == [5, 2, 5]


def test_each_geometry_has_its_own_table(device):
    x = line([1, 2, 3], device)
    for size, expected in (3, [3, 6, 5]), (5, [6, 6, 6]):
        assert (
            sp.functional.submanifold_conv(x, ones(size, device=device)).features.flatten().tolist()
            == expected
        )


def test_a_grid_without_edges_loses_no_site(device):
    y = sp.functional.conv(line([5], device, sites=[2]), ones(2, device=device), stride=2)
    assert (y.coords.tolist(), y.features.tolist()) == ([[0, 1]], [[5]])


def test_a_grid_past_32_bits_of_cells_does_not_overflow(device):
    coords = torch.tensor([[31, 65535, 65535], [0, 0, 0]], device=device)
    x = sp.SparseTensor(torch.tensor([[7.0], [1.0]], device=device), coords, (65536, 65536), 32)
    y = sp.functional.conv(x, ones(2, 2, device=device), stride=2)
    assert (y.coords.tolist(), y.features.tolist()) == ([[0, 0, 0], [31, 32767, 32767]], [[1], [7]])


def test_no_sites_give_a_weight_gradient_of_zeros(device):
    layer = sp.nn.Conv1d(3, 5, 3, device=device)
    y = layer(random_tensor(0, 3, (9,), device))
    y.features.sum().backward()
    assert y.features.shape == (0, 5)
    assert torch.equal(layer.weight.grad, torch.zeros_like(layer.weight))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("features", [torch.float16, torch.float32], ids=str)
def test_autocast_computes_in_its_type_in_either_mode(device, features, training):
    layer = sp.nn.SubmanifoldConv1d(1, 1, 3, bias=False, device=device).train(training)
    torch.nn.init.ones_(layer.weight)
    with torch.autocast(device.type, torch.float16), torch.set_grad_enabled(training):
        y = layer(line([1, 2, 3], device, dtype=features)).features
    assert (y.dtype, y.flatten().tolist()) == (torch.float16, [3, 6, 5])
    if training:
        y.sum().backward()
        assert (layer.weight.grad.dtype, layer.weight.grad.flatten().tolist()) == (torch.float32, [3, 6, 5])


@pytest.mark.large
def test_copies_never_race_with_the_tensor_cores(device, dtype):
    side = 64 if device.type == "cuda" else 8
    # Small integers keep every sum exact, and each row differs, so a stale or misplaced one shows.
    grid = torch.randint(1, 4, (1, 128, side, side, side), device=device).to(dtype)
    weight = ((torch.rand(128, 2, 2, 2, 128, device=device) < 0.05) * 1.0).to(dtype)
    expected = torch.conv3d(grid.double(), weight.movedim(-1, 1).double(), stride=2)
    x = sp.SparseTensor.from_dense(grid)
    for _ in range(5):
        assert torch.equal(sp.functional.conv(x, weight, stride=2).dense().double(), expected)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda x: sp.nn.Conv3d(4, 2, 3)(x), ValueError, r"3 channels; expected \[out, k, k, k, 3\]"),
        (lambda x: sp.nn.Conv2d(3, 2, 3)(x), ValueError, "x has 3 axes"),
        (lambda x: sp.nn.Conv3d(3, 2, 3)(x.features), TypeError, "SparseTensor"),
        (lambda x: sp.nn.Conv3d(3, 2, 3).half()(x), TypeError, "autocast"),
        (lambda x: sp.nn.Conv3d(3, 2, 3, device="meta")(x), ValueError, "weight is on meta"),
        (lambda x: sp.nn.Conv3d(3, 2, 7)(x), ValueError, "output grid"),
        (lambda x: sp.nn.Conv3d(3, 2, 3, stride=0), ValueError, "stride"),
        (lambda x: sp.nn.Conv3d(0, 2, 3), ValueError, "in_channels"),
        (lambda x: sp.nn.Conv3d(3, 2, 3, groups=2), ValueError, "groups"),
        (lambda x: sp.nn.SubmanifoldConv3d(3, 2, 101), ValueError, "offsets"),
        (lambda x: sp.nn.ConvTranspose3d(3, 2, 2, 2, output_padding=2), ValueError, "output_padding"),
        (lambda x: sp.nn.ConvTranspose3d(3, 2, 2)(x, line([1])), ValueError, "target has 1 axes"),
        (lambda x: sp.nn.InverseConv3d(3, 2, 2)(x), ValueError, "no strided layer"),
        (
            lambda x: sp.nn.InverseConv3d(3, 2, 3)(sp.nn.Conv3d(3, 3, 2, 2)(x)),
            ValueError,
            r"expected \(2, 2, 2\)",
        ),
        (lambda x: sp.functional.conv(x, torch.ones(2, 1, 1, 1, 3), torch.ones(3)), ValueError, "bias"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(random_tensor(10, 3, (4, 4, 4)))

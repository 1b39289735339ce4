"""What the recorded programs cannot show: the faults left out, errors, and torch's machinery."""

import copy

import numpy as np
import pytest
import torch
from ranks import ranks
from tolerance import assert_close

from sparsepool.compat import minkowski as ME
from sparsepool.compat.minkowski.modules.resnet_block import BasicBlock, Bottleneck


def scan(device="cpu", samples=2, channels=4, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    coords = torch.randint(-5, 5, (300, 4), generator=generator)
    coords[:, 0] = torch.arange(300) % samples
    features = torch.randn(300, channels, generator=generator).to(dtype)
    return ME.SparseTensor(features, coords.int(), device=device)


def line(*sites, **options):
    coords = torch.tensor([[0, site] for site in sites])
    return ME.SparseTensor(torch.ones(len(sites), 1), coords, **options)


def network():
    torch.manual_seed(0)
    shortcut = ME.MinkowskiConvolution(8, 16, 1, 2, dimension=3)
    return torch.nn.Sequential(
        ME.MinkowskiConvolution(4, 8, 5, dimension=3),
        ME.MinkowskiReLU(inplace=True),
        BasicBlock(8, 16, 2, downsample=shortcut, dimension=3),
        Bottleneck(16, 4, dimension=3),
        ME.MinkowskiConvolutionTranspose(16, 8, 2, 2, dimension=3),
        ME.MinkowskiInstanceNorm(8),
        ME.MinkowskiConvolution(8, 3, 1, bias=True, dimension=3),
    )


@pytest.mark.parametrize("layer", [ME.MinkowskiGlobalSumPooling, ME.MinkowskiGlobalMaxPooling])
def test_row_i_of_a_global_pool_is_sample_i(device, layer):
    x = scan(device, samples=6)
    x = ME.MinkowskiPruning()(x, x.C[:, 0] != 3)
    reduce = torch.sum if layer is ME.MinkowskiGlobalSumPooling else torch.amax
    rows = [reduce(x.F[x.C[:, 0] == i], 0) if i != 3 else x.F.new_zeros(4) for i in range(6)]
    y = layer()(x)
    assert_close(y.F, torch.stack(rows))
    assert y.C[:, 0].tolist() == list(range(6)) and y.tensor_stride == [0, 0, 0]
    assert torch.equal(ME.MinkowskiBroadcast()(x, y).F, y.F[x.C[:, 0].long()])


def test_a_slice_gives_each_point_its_own_cell_or_zero(device):
    points = torch.cat([torch.zeros(50, 1), torch.randn(50, 3) * 4], dim=1).to(device)
    cells = (points[:, 1:] / 2).floor()
    field = ME.TensorField(cells, points)
    y = ME.MinkowskiMaxPooling(2, 2, dimension=3)(field.sparse())
    assert torch.equal(y.slice(field).F, cells)
    kept = ME.MinkowskiPruning()(y, y.C[:, 1] >= 0)
    assert torch.equal(kept.slice(field).F, cells * (cells[:, :1] >= 0))
    for mode in "RANDOM_SUBSAMPLE", "UNWEIGHTED_AVERAGE":
        again = field.sparse(1, kept.coordinate_map_key, ME.SparseTensorQuantizationMode[mode])
        assert_close(again.F, kept.F)


def test_an_empty_window_has_the_maximum_zero():
    assert ME.MinkowskiMaxPooling(1, 2, dimension=1)(line(0, 3)).F.tolist() == [[1], [0]]


def test_expanding_makes_sites_below_zero_at_any_stride():
    y = ME.MinkowskiConvolution(1, 1, 3, expand_coordinates=True, dimension=1)(line(0, tensor_stride=3))
    assert y.C[:, 1].tolist() == [-3, 0, 3]


def test_pruned_tensors_stride_onto_their_own_sites():
    x, prune, down = line(0, 2, 4), ME.MinkowskiPruning(), ME.MinkowskiSumPooling(2, 2, dimension=1)
    prune(down(x), torch.tensor([True, False, False]))
    assert down(prune(x, torch.tensor([False, True, True]))).C[:, 1].tolist() == [2, 4]


def test_a_layer_may_be_given_its_output_sites():
    x, layer = line(0, 1, 5), ME.MinkowskiSumPooling(3, dimension=1)
    wanted = line(9, 1, 4, coordinate_manager=x.coordinate_manager)
    for target in wanted, wanted.coordinate_map_key, wanted.C:
        y = layer(x, target)
        assert y.C[:, 1].tolist() == [9, 1, 4] and y.F[:, 0].tolist() == [0, 2, 1]


def test_a_tensor_pruned_to_nothing_goes_through(device):
    x = scan(device)
    y = network().to(device).eval()(ME.MinkowskiPruning()(x, torch.zeros(len(x), dtype=torch.bool)))
    assert y.shape == (len(x), 3) and y.F.isfinite().all()  # Going up returns to the input's sites.


def test_a_write_to_coordinates_moves_no_site():
    x = line(0, 1)
    x.C[1, 1] = 7
    assert ME.MinkowskiSumPooling(3, dimension=1)(x).F.tolist() == [[2], [2]]


def test_labels_that_disagree_are_ignored():
    points = np.array([[0.2, -0.1], [5.0, 5.0], [0.7, -0.9], [5.5, 5.1], [0.1, -0.5]])
    cells, labels, index = ME.utils.sparse_quantize(
        points, labels=np.array([1, 2, 3, 2, 1]), return_index=True
    )
    assert isinstance(cells, np.ndarray) and cells.tolist() == [[0, -1], [5, 5]]
    assert labels.tolist() == [-100, 2] and index.tolist() == [0, 1]


def test_dense_arrays_come_back():
    array = torch.randn(2, 3, 4, 5) * (torch.rand(2, 1, 4, 5) > 0.5)
    for x in ME.to_sparse(array), ME.MinkowskiToSparseTensor()(array):
        assert torch.equal(ME.MinkowskiToDenseTensor(array.shape)(x), array)
    assert len(ME.to_sparse(array)) == array.any(1).sum()


def test_a_shared_manager_lets_inputs_be_added():
    ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SHARE_COORDINATE_MANAGER)
    try:
        assert ME.MinkowskiUnion()(line(0, 1), line(1, 2)).F[:, 0].tolist() == [1, 2, 1]
    finally:
        ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER)
        ME.clear_global_coordinate_manager()


def test_kaiming_reads_a_kernel_as_offsets_in_out():
    kernel = ME.utils.kaiming_normal_(torch.empty(27, 16, 64), mode="fan_out", nonlinearity="relu")
    assert kernel.std().item() == pytest.approx((2 / (27 * 64)) ** 0.5, rel=0.02)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: line(0) + line(0), "different coordinate managers"),
        (
            lambda: ME.cat(x := line(0), line(0, coordinate_manager=x.coordinate_manager)),
            "same coordinate_map_key",
        ),
        (lambda: line(1, tensor_stride=2), "multiples of tensor_stride"),
        (lambda: line(float("nan")), "finite"),
        (lambda: line(-1).dense(), "min_coordinate"),
        (lambda: line(4).dense((1, 1, 3)), "room for"),
        (lambda: line(1, 1, quantization_mode=ME.SparseTensorQuantizationMode.NO_QUANTIZATION), "repeat"),
        (lambda: ME.SparseTensor(torch.ones(2, 1), torch.zeros(3, 2)), "a row a site"),
        (lambda: ME.SparseTensor(torch.ones(2, 1)), "either coordinates"),
        (lambda: ME.MinkowskiConvolution(2, 2, 3, dimension=1)(line(0)), "1 channels; expected 2"),
        (lambda: ME.MinkowskiConvolution(1, 1, 1, dimension=3)(line(0)), "dimension=3"),
        (lambda: ME.MinkowskiConvolutionTranspose(1, 1, 2, 2, dimension=1)(line(0)), "follows a strided"),
        (lambda: ME.MinkowskiReLU()(torch.ones(2)), "expected a SparseTensor"),
        (lambda: ME.KernelGenerator(3, region_type=ME.RegionType(2), dimension=3), "CUSTOM"),
        (lambda: ME.MinkowskiBroadcastAddition()(x := line(0), x), "global pool"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        call()


def test_a_network_follows_float64_in_float32_and_under_autocast(device):
    net = network().to(device)
    exact = copy.deepcopy(net).double()
    expected = exact(scan(device, dtype=torch.float64)).F
    expected.square().sum().backward()
    actual = net(scan(device)).F
    actual.square().sum().backward()
    assert_close(actual, expected)
    assert_close(*(torch.cat([each.grad.flatten() for each in model.parameters()]) for model in (net, exact)))
    with torch.autocast(device.type, torch.float16):
        half = net(scan(device)).F
    half.float().sum().backward()
    assert half.dtype == torch.float16 and net[0].kernel.grad.isfinite().all()
    assert_close(half, expected, torch.bfloat16)  # Nine layers, each of which rounds to float16.


@pytest.mark.skipif(torch.__version__ < "2.11", reason="one graph needs torch 2.11")
def test_a_network_compiles_as_one_graph():
    net = network().eval()

    def run(features, coords):
        return net(ME.SparseTensor(features, coords)).F

    x = scan()
    inputs = torch.cat([x.F, -x.F[:9]]), torch.cat([x.C, x.C[:9]])
    assert_close(torch.compile(run, backend="eager", fullgraph=True)(*inputs), net(x).F)


def step_of_rank():
    net = ME.MinkowskiSyncBatchNorm.convert_sync_batchnorm(network())
    wrapped = torch.nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
    out = wrapped(scan(samples=1, seed=torch.distributed.get_rank())).F
    out.square().sum().backward()
    return out.detach(), net[0].kernel.grad, list(net.state_dict())


def test_two_ranks_with_synchronised_norms_are_one_batch():
    with ranks(2) as run:
        outs, gradients, keys = zip(*run(step_of_rank), strict=True)
    parts, net = [scan(samples=1, seed=seed) for seed in range(2)], network().double()
    coords, features = ME.utils.sparse_collate([x.C[:, 1:] for x in parts], [x.F.double() for x in parts])
    expected = net(ME.SparseTensor(features, coords)).F
    (expected.square().sum() / 2).backward()
    assert_close(torch.cat(outs), expected)
    assert_close(gradients[1], net[0].kernel.grad)
    assert keys[0] == list(net.state_dict())

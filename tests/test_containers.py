import copy
import gc
import weakref

import pytest
import torch
from sites import line, random_tensor
from tolerance import assert_close

import sparsepool as sp
from sparsepool.kernels import backends


def random_block(in_channels, channels, device, dtype, relu=True, norm=sp.nn.BatchNorm, size=3):
    block = sp.nn.ConvBlock(sp.nn.SubmanifoldConv3d(in_channels, channels, size), norm(channels), relu)
    for tensor in block.norm.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    block.conv.to(dtype)
    return block.to(device)


def by_parts(block, x, residual):
    """A float64 copy of the block's parts, and what they give before the ReLU, using torch's norm."""
    conv, norm = (
        copy.deepcopy(part).double() for part in (block.conv, getattr(block.norm, "state", block.norm))
    )
    y = norm(conv(x.to(torch.float64)).features)
    return conv, norm, y if residual is None else y + residual.features.double()


@pytest.mark.parametrize("channels", [(6, 32), (20, 3), (32, 96), (16, 100), (64, 264)], ids=str)
@pytest.mark.parametrize("relu, add", [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("training", [True, False])
def test_block_matches_its_parts(device, dtype, training, relu, add, channels):
    block = random_block(*channels, device, dtype, relu).train(training)
    x = random_tensor(300, channels[0], (6, 7, 8), device, dtype)
    residual = (
        x.with_features(torch.randn(300, channels[1]).to(device, dtype).requires_grad_()) if add else None
    )
    conv, norm, before_relu = by_parts(block, x, residual)
    expected = before_relu.relu() if relu else before_relu

    y = block(x, residual).features
    assert_close(y, expected)
    assert_close(block.norm.running_var, norm.running_var, dtype)
    with torch.no_grad():
        assert_close(block(x, residual).features, expected)

    # Within a rounding of 0 the ReLU may go either way, so no gradient is sent there.
    grad = (torch.randn_like(expected) * (before_relu.abs() > 0.1)).to(dtype)
    inputs = [x.features, *([residual.features] if add else [])]
    actual = torch.autograd.grad(y, [*inputs, block.conv.weight, *block.norm.parameters()], grad)
    wanted = torch.autograd.grad(expected, [*inputs, conv.weight, *norm.parameters()], grad.double())
    for ours, theirs in zip(actual, wanted, strict=True):
        assert_close(ours, theirs, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [(32, 96), (16, 100), (64, 264)], ids=str)
def test_mma_sync_epilogue_matches_its_parts(dtype, channels):
    with backends.switched(wgmma=False):
        test_block_matches_its_parts(torch.device("cuda"), dtype, False, True, True, channels)


@pytest.mark.parametrize("training", [True, False])
def test_nan_passes_the_fused_relu(device, training):
    block = random_block(16, 16, device, torch.float16).train(training)
    x = random_tensor(9, 16, (3, 3, 3), device, torch.float16)
    with torch.no_grad():
        assert block(x, x.with_features(x.features * torch.nan)).features.isnan().all()


def test_a_slice_of_a_concatenations_gradient_is_read_in_place(device, dtype):
    x = random_tensor(129, 8, (6, 7, 8), device, dtype)
    block = random_block(8, 16, device, dtype)
    for first in 8, 3:
        grad = torch.randn(129, 40).to(device, dtype)[:, first : first + 16]
        sliced, copied = (
            torch.autograd.grad(block(x).features, x.features, g)[0] for g in (grad, grad.clone())
        )
        assert torch.equal(sliced, copied)


def nodes_behind(tensor):
    node, count = tensor.grad_fn, 0
    while node is not None and node.next_functions:
        node, count = node.next_functions[0][0], count + 1
    return count


@pytest.mark.parametrize("norm", [sp.nn.BatchNorm, torch.nn.BatchNorm1d, torch.nn.SyncBatchNorm])
def test_sequential_fuses_conv_norm_and_relu_into_one_node(device, norm):
    block = random_block(8, 8, device, torch.float32, norm=norm)
    x = random_tensor(50, 8, (4, 4, 4), device)
    y = sp.nn.Sequential(block.conv, block.norm, torch.nn.ReLU(inplace=True))(x).features
    assert nodes_behind(y) == 1
    assert torch.equal(y, block(x).features)


@pytest.mark.parametrize("hooked", [0, 1, 2])
def test_a_hooked_module_is_really_called(hooked):
    model = sp.nn.Sequential(sp.nn.SubmanifoldConv3d(3, 8, 3), sp.nn.BatchNorm(8), torch.nn.ReLU())
    x = random_tensor(50, 3, (4, 4, 4))
    fused, calls = model(x).features, []
    model[hooked].register_forward_hook(lambda *_: calls.append(hooked))
    assert_close(model(x).features, fused)
    assert calls == [hooked]


def test_a_container_really_calls_a_block_that_could_tell():
    class Counted(sp.nn.ConvBlock):
        def __call__(self, x):
            calls.append("own call")
            return super().__call__(x)

    kinds, calls = (sp.nn.ConvBlock, Counted, sp.nn.ConvBlock), []
    blocks = [kind(sp.nn.SubmanifoldConv3d(3, 3, 3), sp.nn.BatchNorm(3)) for kind in kinds]
    blocks[0].register_forward_hook(lambda *_: calls.append("hook"))
    blocks[2]._compiled_call_impl = lambda x: calls.append("compiled")  # what `Module.compile` sets
    sp.nn.Sequential(*blocks)(random_tensor(50, 3, (4, 4, 4)))
    assert calls == ["hook", "own call", "compiled"]


def test_a_subclass_keeps_its_own_forward():
    class Muted(torch.nn.BatchNorm1d):
        def forward(self, x):
            return torch.zeros_like(x)

    x = line([1, 2, 3])
    assert sp.nn.ConvBlock(sp.nn.SubmanifoldConv1d(1, 1, 3), Muted(1))(x, x).features.tolist() == [
        [1],
        [2],
        [3],
    ]


def test_sequential_hands_each_module_what_it_takes():
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = sp.nn.Conv1d(4, 2, 2, 2)

        def forward(self, x):
            return self.conv(x)

    class Densify(sp.nn.SparseModule):
        def forward(self, x):
            return x.dense()

    model = sp.nn.Sequential(torch.nn.Linear(1, 4), Wrapper(), Densify(), torch.nn.Flatten())
    assert model(line([1, 2, 3], spatial_shape=[6])).shape == (1, 6)
    assert model[:2](line([1, 2, 3])).features.shape == (2, 2)


def test_a_float32_residual_under_autocast_is_added_as_torch_would(device):
    block = random_block(8, 8, device, torch.float32)
    x = random_tensor(50, 8, (4, 4, 4), device)
    expected = by_parts(block, x, x)[2].relu()
    with torch.autocast(device.type, torch.bfloat16):
        y = block(x, x).features
    assert y.dtype == torch.float32
    assert_close(y, expected, torch.bfloat16)


def test_a_bad_residual_is_refused_before_the_statistics_move():
    block = sp.nn.ConvBlock(sp.nn.SubmanifoldConv1d(1, 1, 3), sp.nn.BatchNorm(1))
    x = line([1, 2])
    for residual, message in (line([1, 2], sites=[1, 0]), "row for row"), (sp.cat([x, x]), "2 channels"):
        with pytest.raises(ValueError, match=message):
            block(x, residual)
    assert block.norm.num_batches_tracked == 0


def test_backward_runs_twice_if_the_graph_is_retained(device):
    x = random_tensor(50, 3, (4, 4, 4), device)
    loss = random_block(3, 8, device, torch.float32)(x).features.square().sum()
    first = torch.autograd.grad(loss, x.features, retain_graph=True)
    assert torch.equal(first[0], torch.autograd.grad(loss, x.features)[0])
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_kept_loss_holds_no_sites_even_without_the_cycle_collector(device):
    model = sp.models.UNet(3, 2, widths=(8, 8), depths=(1, 1), stem_kernel=3).to(device)
    x = random_tensor(50, 3, (4, 4, 4), device)
    coords = weakref.ref(x.coords)
    gc.disable()
    try:
        loss = model(x).features.sum()
        loss.backward()
        del x
        assert coords() is None
    finally:
        gc.enable()

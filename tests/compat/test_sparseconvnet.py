"""What the recorded programs cannot show of the stand-in for SparseConvNet."""

import pytest
import torch
from ranks import ranks
from tolerance import assert_close

from sparsepool.compat import sparseconvnet as scn


def line(*sites, size=8, mode=3):
    return scn.InputLayer(1, size, mode)([torch.tensor(sites)[:, None], torch.ones(len(sites), 1)])


def network():
    torch.manual_seed(0)
    unet = scn.UNet(3, 1, [8, 16], True, n_input_planes=4)
    return scn.Sequential(scn.InputLayer(3, 8, 4), unet, scn.OutputLayer(3))


def points(sample):
    generator = torch.Generator().manual_seed(sample)
    return torch.randint(8, (200, 3), generator=generator), torch.randn(200, 4, generator=generator)


def test_padded_batches_come_back(device):
    coords = torch.tensor([[[1, 1], [1, 1], [-1, -1]], [[1, 1], [-1, -1], [-1, -1]]])
    x = scn.BLInputLayer(2, 4)([coords, torch.arange(1.0, 7, device=device).view(2, 3, 1)])
    assert x.get_spatial_locations().tolist() == [[1, 1, 0], [1, 1, 1]]
    assert scn.BLOutputLayer(2)(x)[..., 0].tolist() == [[3, 3, 0], [4, 0, 0]]


@pytest.mark.parametrize(("mode", "rows"), [(1, [1, 2, 0]), (2, [0, 2, 3]), (3, [4, 2, 4])])
def test_a_point_gets_its_sites_row_unless_it_was_dropped(mode, rows):
    x = scn.InputLayer(1, 4, mode)([torch.tensor([[2], [0], [2]]), torch.tensor([[1.0], [2], [3]])])
    assert scn.OutputLayer(1)(x)[:, 0].tolist() == rows


def test_input_spatial_size_runs_the_layers_backwards():
    net = scn.SparseVggNet(2, 1, [["C", 2], "MP", ["C", 2, 2], ["MP", 2, 2]])
    assert net.input_spatial_size(torch.tensor([1, 3])).tolist() == [5, 13]


def test_checkpoints_keep_the_last_epoch_and_powers_of_two(tmp_path):
    name, net = str(tmp_path / "run[1]"), scn.NetworkInNetwork(1, 1, True)
    assert scn.checkpoint_restore(net, name, "net", use_cuda=False) == 1
    for epoch in range(1, 7):
        net.bias.data.fill_(epoch)
        scn.checkpoint_save(net, name, "net", epoch, use_cuda=False)
    assert sorted(int(file.name.split("-")[1]) for file in tmp_path.iterdir()) == [1, 2, 4, 6]
    assert scn.checkpoint_restore(net, name, "net", False, epoch=2) == 3 and net.bias.item() == 2
    assert scn.checkpoint_restore(net, name, "net", False) == 7 and net.bias.item() == 6


def both_windows():
    x = line(1, 7, size=9)
    return scn.MaxPooling(1, 3, 2)(x), scn.MaxPooling(1, 6, 1)(x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: line(1, 1, mode=0), "repeat"),
        (lambda: line(8), "spatial_shape"),
        (lambda: scn.MaxPooling(1, 3, 2)(line(0)), "does not tile"),
        (lambda: scn.UnPooling(1, 2, 2)(line(0)), r"no sites of spatial_size \[16\]"),
        (lambda: scn.OutputLayer(1)(scn.MaxPooling(1, 2, 2)(line(0))), "expected the input's"),
        (lambda: scn.AddTable()([line(0), line(1)]), "same sites"),
        (lambda: scn.SubmanifoldConvolution(1, 2, 2, 3, False)(line(0)), "1 channels; expected 2"),
        (lambda: scn.ReLU()(torch.ones(1)), "InputLayer"),
        (lambda: scn.forward_pass_hidden_states, "Set it to 0"),
        (both_windows, "one set for each size"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError, AttributeError), match=message):
        call()


def test_autocast_follows_float64(device):
    (coords, features), net = points(0), network().to(device)
    with torch.autocast(device.type, torch.float16):
        half = net([coords, features.to(device)])
    half.float().sum().backward()
    assert all(each.grad.isfinite().all() for each in net.parameters())
    assert_close(half, net.double()([coords, features.to(device).double()]), torch.float16)


def step_of_rank():
    net = torch.nn.parallel.DistributedDataParallel(scn.synchronize_norms(network()))
    out = net(list(points(torch.distributed.get_rank())))
    out.square().sum().backward()
    return out.detach(), torch.cat([each.grad.flatten() for each in net.parameters()])


def test_two_ranks_with_synchronised_norms_are_one_batch():
    with ranks(2) as run:
        outs, gradients = zip(*run(step_of_rank), strict=True)
    (coords, features), net = map(torch.cat, zip(points(0), points(1), strict=True)), network().double()
    expected = net([torch.cat([coords, torch.arange(400)[:, None] // 200], dim=1), features.double()])
    (expected.square().sum() / 2).backward()
    assert_close(torch.cat(outs), expected)
    assert_close(gradients[0], torch.cat([each.grad.flatten() for each in net.parameters()]))

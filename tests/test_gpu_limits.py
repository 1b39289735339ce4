"""Huge tensors, long runs and a full card."""

import contextlib
import gc

import pytest
import torch
from sites import random_tensor
from tolerance import assert_close

import sparsepool as sp

pytestmark = pytest.mark.gpu

CHANNELS, PERIOD = 256, 1001
PERIODS = 2**31 // (CHANNELS * PERIOD) + 3


@pytest.fixture(autouse=True)
def give_memory_back():
    torch.cuda.empty_cache()
    yield
    torch.cuda.empty_cache()


def on_a_periodic_line(layer, pattern, periods):
    """The first, least, greatest and last period of the output and input gradient; the other gradients."""
    line = pattern.repeat(periods + 1, 1)
    features, grad = line[:-PERIOD].requires_grad_(), line[7 : 7 - PERIOD]
    coords = torch.nn.functional.pad(torch.arange(len(features), device="cuda")[:, None], (1, 0))
    with torch.autocast("cuda", torch.float16):
        y = layer(sp.SparseTensor(features, coords, (len(features),))).features
    x_grad, *grads = torch.autograd.grad(y, [features, *layer.parameters()], grad)
    by_period = (rows.detach().view(periods, PERIOD, CHANNELS) for rows in (y, x_grad))
    return [torch.stack([p[0], p[1:-1].amin(0), p[1:-1].amax(0), p[-1]]) for p in by_period], grads


@pytest.mark.parametrize(
    "make",
    [
        lambda: sp.nn.SubmanifoldConv1d(CHANNELS, CHANNELS, 3),
        lambda: sp.nn.SubmanifoldConv1d(CHANNELS, CHANNELS, 3, groups=CHANNELS),
        lambda: sp.nn.BatchNorm(CHANNELS),
        lambda: sp.nn.MaxPool1d(3, 1, 1),
        lambda: sp.nn.AvgPool1d(3, 1, 1),
    ],
    ids=["conv", "depthwise", "norm", "max", "avg"],
)
def test_features_past_31_bits_of_elements_give_what_a_short_line_does(make):
    if torch.cuda.mem_get_info()[0] < 20 * 10**9:
        pytest.skip("needs 20 GB of free GPU memory")
    layer, pattern = make().cuda(), torch.randn(PERIOD, CHANNELS, device="cuda", dtype=torch.float16)
    rows, grads = on_a_periodic_line(layer, pattern, PERIODS)
    expected_rows, of_three = on_a_periodic_line(layer, pattern, 3)
    of_four = on_a_periodic_line(layer, pattern, 4)[1]
    for actual, expected in zip(rows, expected_rows, strict=True):
        assert_close(actual, expected)
    for actual, three, four in zip(grads, of_three, of_four, strict=True):
        assert_close(actual, three + (PERIODS - 3) * (four - three), torch.float16)


def pool_each_sample(x, mode):
    sites = torch.cartesian_prod(*(torch.arange(size, device=x.device) for size in x.shape[:2]))
    return sp.functional.active_pooling(sp.SparseTensor(x.flatten(0, 1), sites), mode)


PER_SAMPLE = {
    "mean": ((1001, 256), lambda x: pool_each_sample(x, "mean")),
    "max": ((1001, 256), lambda x: pool_each_sample(x, "max")),
    "lrn rows": ((256,), sp.nn.LocalResponseNorm(5, alpha=1)),
    "lrn small planes": ((20, 49), sp.nn.LocalResponseNorm(5, alpha=1)),
    "lrn large planes": ((20, 1001), sp.nn.LocalResponseNorm(5, alpha=1)),
    "softmax": ((200,), lambda x: sp.nn.FocalLoss(reduction="none")(x, x.new_ones(len(x), dtype=torch.long))),
    "psa": ((361, 19, 19), sp.nn.PSAMask("distribute", 19)),
}


@pytest.mark.parametrize("name", PER_SAMPLE)
def test_a_sample_past_31_bits_of_elements_gives_what_it_does_alone(name):
    if torch.cuda.mem_get_info()[0] < 20 * 10**9:
        pytest.skip("needs 20 GB of free GPU memory")
    shape, operator = PER_SAMPLE[name]
    sample = torch.randn(1, *shape, device="cuda", dtype=torch.float16)

    def last_of(samples):
        x = sample.new_zeros(samples, *shape)
        x[-1:] = sample
        out = operator(x.requires_grad_())
        return out[-1].detach().clone(), torch.autograd.grad(out, x, out.detach())[0][-1].clone()

    for actual, expected in zip(last_of(2**31 // sample.numel() + 2), last_of(1), strict=True):
        assert_close(actual, expected)


def tiny_net(channels):
    return sp.nn.Sequential(
        sp.nn.ConvBlock(sp.nn.SubmanifoldConv2d(channels, channels, 3), sp.nn.BatchNorm(channels)),
        sp.nn.MaxPool2d(2),
        sp.nn.SubmanifoldConv2d(channels, channels, 3, groups=channels),
        sp.nn.InverseConv2d(channels, channels, 2),
    ).cuda()


def test_a_thousand_steps_without_the_cycle_collector_leave_memory_flat():
    net = tiny_net(16)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)
    with torch.no_grad():
        batches = [random_tensor(200 + 37 * i, 16, (40, 40)).pin_memory() for i in range(50)]
    held = []
    gc.collect()
    gc.disable()
    try:
        for _ in range(20):
            for batch in batches:
                optimizer.zero_grad()
                net(batch.to("cuda", non_blocking=True)).features.square().mean().backward()
                optimizer.step()
            held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    finally:
        gc.enable()
    assert set(held[1:]) == {held[1]}


@contextlib.contextmanager
def room_for(size):
    """Let torch allocate about `size` bytes more than it has in use."""
    torch.cuda.empty_cache()
    reserved, total = torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[1]
    try:
        torch.cuda.set_per_process_memory_fraction(reserved / total)
        gaps = []  # Between the blocks in use, which would be room too.
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            while True:
                gaps.append(torch.empty(2**22, dtype=torch.uint8, device="cuda"))
        torch.cuda.set_per_process_memory_fraction((reserved + size) / total)
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_after_running_out_of_memory_a_smaller_batch_works_and_then_the_same_one():
    net = tiny_net(32)
    small, large = (random_tensor(rows, 32, (1000, 1000), "cuda") for rows in (500, 1_000_000))

    def afresh(x):
        return sp.SparseTensor(x.features, x.coords)

    def gradients(x):
        return torch.autograd.grad(net(x).features.square().mean(), list(net.parameters()))

    expected_small, before = gradients(afresh(small)), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    expected_large = gradients(afresh(large))
    needed = torch.cuda.max_memory_allocated() - before
    for share in 0.1, 0.25, 0.5, 0.75:
        x = afresh(large)
        with room_for(share * needed):
            with pytest.raises(torch.cuda.OutOfMemoryError):
                gradients(x)
            assert all(map(torch.equal, gradients(afresh(small)), expected_small))
        assert all(map(torch.equal, gradients(x), expected_large))

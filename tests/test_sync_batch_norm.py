"""Each `on_rank_*` function runs in every process of a group. On a GPU the gloo ranks share the card."""

import copy
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import ranks
from sites import random_coords
from tolerance import assert_close
from torch.nn.parallel import DistributedDataParallel

import sparsepool as sp
from sparsepool.compat import mmcv

CONVERSIONS = {"ours": sp.nn.SyncBatchNorm.convert, "torch": torch.nn.SyncBatchNorm.convert_sync_batchnorm}


@pytest.fixture(scope="module")
def two_ranks():
    with ranks(2) as run:
        yield run


def statistics(model):
    return {name: buffer.cpu() for name, buffer in model.named_buffers()}


def on_rank_step(norm, inputs, grads, device):
    x = inputs[dist.get_rank()].to(device).detach().requires_grad_()
    out = norm.to(device)(x)
    out.backward(grads[dist.get_rank()].to(device))
    return out.detach().cpu(), x.grad.cpu(), norm.weight.grad.cpu(), norm.bias.grad.cpu(), norm.cpu()


def random_norm(kind, *arguments, **options):
    norm = kind(*arguments, **options)
    torch.nn.init.normal_(norm.weight)
    torch.nn.init.normal_(norm.bias)
    return norm


def assert_like_one_norm(results, norm, inputs, grads):
    """Compares the ranks' results with torch's norm of the joined rows, in float64."""
    x, weight, bias, mean, variance = (
        tensor.detach().double()
        for tensor in (torch.cat(inputs), norm.weight, norm.bias, norm.running_mean, norm.running_var)
    )
    leaves = [tensor.requires_grad_() for tensor in (x, weight, bias)]
    expected = torch.nn.functional.batch_norm(x, mean, variance, weight, bias, training=True)
    expected_grads = torch.autograd.grad(expected, leaves, torch.cat(grads).double())
    outs, x_grads, weight_grads, bias_grads, norms = zip(*results, strict=True)
    actual = torch.cat(outs), torch.cat(x_grads), sum(weight_grads), sum(bias_grads)
    for value, exact in zip(actual, (expected, *expected_grads), strict=True):
        assert_close(value, exact)
    assert_close(norms[0].running_mean, mean)
    assert_close(norms[0].running_var, variance)
    for other in norms:
        torch.testing.assert_close(statistics(other), statistics(norms[0]), rtol=0, atol=0)


def uneven(counts, shape, dtype=torch.float32):
    """Inputs whose ranks differ in mean and spread, and gradients."""
    inputs = [((rank + 1) * torch.randn(count, *shape) + rank).to(dtype) for rank, count in enumerate(counts)]
    return inputs, [torch.randn_like(x) for x in inputs]


def step_on_columns(run, norm, columns, device):
    inputs = [torch.tensor(column, dtype=torch.float32).view(-1, 1) for column in columns]
    return run(on_rank_step, norm, inputs, inputs, device)


@pytest.mark.parametrize("counts", [(300, 7), (0, 129), (1, 4)])
@pytest.mark.parametrize("shape", [(20,), (3, 2, 5)])
def test_ranks_equal_one_norm_over_all_rows(two_ranks, device, dtype, counts, shape):
    norm, batch = random_norm(sp.nn.SyncBatchNorm, shape[0]), uneven(counts, shape, dtype)
    assert_like_one_norm(two_ranks(on_rank_step, norm, *batch, device), norm, *batch)


def test_uneven_ranks_are_weighted_by_their_rows(two_ranks, device):
    for *_, norm in step_on_columns(two_ranks, sp.nn.SyncBatchNorm(1), [[0, 2], [4, 6, 8, 10]], device):
        assert [norm.running_mean.item(), norm.running_var.item()] == pytest.approx([0.5, 2.3])


def test_empty_rank_leaves_statistics_exact(two_ranks, device):
    results = step_on_columns(two_ranks, sp.nn.SyncBatchNorm(1), [[1, 3], []], device)
    assert [out.flatten().tolist() for out, *_ in results] == [pytest.approx([-1, 1], abs=1e-4), []]
    for *_, norm in results:
        assert [norm.running_mean.item(), norm.running_var.item()] == pytest.approx([0.2, 1.1])


@pytest.mark.parametrize("columns", [[[], []], [[], [5]]])
def test_under_two_rows_in_all_leave_the_statistics(two_ranks, device, columns):
    before = random_norm(sp.nn.SyncBatchNorm, 1)
    for out, x_grad, weight_grad, _, norm in step_on_columns(two_ranks, before, columns, device):
        assert (out == before.bias).all() and not x_grad.any() and not weight_grad.any()
        torch.testing.assert_close(statistics(norm), statistics(before), rtol=0, atol=0)


def test_variance_is_right_when_the_mean_is_a_thousand_spreads(two_ranks, device):
    inputs = [1000 + torch.randn(count, 8) for count in (50_000, 3_000)]
    for *_, norm in two_ranks(on_rank_step, sp.nn.SyncBatchNorm(8, momentum=1), inputs, inputs, device):
        assert_close(norm.running_var, torch.cat(inputs).double().var(0))


def on_rank_step_in_subgroups(norm, inputs, grads, device):
    groups = dist.new_group([0, 2]), dist.new_group([1])
    own, other = groups[::-1] if dist.get_rank() == 1 else groups
    with pytest.raises(ValueError, match="not in its norm's process_group"):
        sp.nn.SyncBatchNorm(4, process_group=other)(inputs[0])
    results = []
    for convert in CONVERSIONS.values():
        *tensors, converted = on_rank_step(convert(copy.deepcopy(norm), own), inputs, grads, device)
        # A group cannot be pickled, so the state goes back in a plain norm.
        results.append((*tensors, copy.deepcopy(norm)))
        results[-1][-1].load_state_dict(converted.state_dict())
    return results


@pytest.fixture(scope="module")
def three_ranks():
    with ranks(3) as run:
        yield run


def test_subgroups_keep_to_themselves(three_ranks, device):
    norm, (inputs, grads) = random_norm(sp.nn.BatchNorm, 4), uneven((30, 9, 4), (4,))
    for results in zip(*three_ranks(on_rank_step_in_subgroups, norm, inputs, grads, device), strict=True):
        for group in slice(0, 3, 2), slice(1, 2):
            assert_like_one_norm(results[group], norm, inputs[group], grads[group])


class Network(sp.nn.SparseModule):
    """Has a norm in each place where one can stand."""

    NORMS = 6

    def __init__(self):
        super().__init__()
        conv = sp.nn.SubmanifoldConv2d
        self.stem = sp.nn.Sequential(conv(3, 8, 3, bias=False), sp.nn.BatchNorm(8), torch.nn.ReLU())
        self.block = sp.nn.ConvBlock(conv(8, 8, 3, bias=False), sp.nn.BatchNorm(8))
        self.down = sp.nn.ConvBlock(sp.nn.Conv2d(8, 8, 2, 2, bias=False), torch.nn.BatchNorm1d(8))
        self.direct = sp.nn.BatchNorm(8, affine=False)
        self.tail = sp.nn.Sequential(torch.nn.Tanh(), torch.nn.BatchNorm1d(8), torch.nn.Tanh())
        self.plain = sp.nn.BatchNorm(8)

    def forward(self, x):
        x = self.stem(x)
        x = self.tail(self.direct(self.down(self.block(x, x))))
        return x.with_features(self.plain(x.features))


class Collectives(ExitStack):
    def __enter__(self):
        spies = (
            mock.patch.object(dist, name, wraps=getattr(dist, name)) for name in ("all_gather", "all_reduce")
        )
        self.spies, self.taken = [self.enter_context(spy) for spy in spies], 0
        return self

    def take(self):
        before, self.taken = self.taken, sum(spy.call_count for spy in self.spies)
        return self.taken - before


def scans(counts):
    return [
        sp.SparseTensor(torch.randn(n, 3) + n / 50, random_coords(n, (16, 16), 1), batch_size=1)
        for n in counts
    ]


def summed_loss(x):
    # A faster wave would magnify each rounding of float32 until the test measured nothing else.
    return (x.features * torch.linspace(0.25, 1, 8).to(x.features) + 1).sin().sum()


def on_rank_train(model, conversion, inputs, device):
    model = CONVERSIONS[conversion](model).to(device)
    # On the CPU, DistributedDataParallel refuses torch's class, so the gradients are averaged by hand.
    by_hand = conversion == "torch" and device.type == "cpu"
    wrapped = model if by_hand else DistributedDataParallel(model, find_unused_parameters=True)
    for _ in range(2):
        model.zero_grad()
        summed_loss(wrapped(inputs[dist.get_rank()].to(device))).backward()
    for parameter in model.parameters() if by_hand else ():
        dist.all_reduce(parameter.grad.div_(dist.get_world_size()))
    return [parameter.grad.cpu() for parameter in model.parameters()], list(statistics(model).values())


def assert_trains_like_one_process(run, conversion, counts, device):
    model, inputs = Network(), scans(counts)
    results = run(on_rank_train, model, conversion, inputs, device)
    for _ in range(2):
        model.double().zero_grad()
        summed_loss(model(sp.collate(inputs).to(torch.float64))).backward()
    expected = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]) / len(counts)
    for grads, buffers in results:
        assert_close(torch.cat([grad.flatten() for grad in grads]), expected)
        for actual, exact in zip(buffers, model.buffers(), strict=True):
            assert_close(actual.float(), exact)


@pytest.mark.parametrize("conversion", CONVERSIONS)
@pytest.mark.parametrize("counts", [(150, 11), (0, 90)])
def test_converted_model_trains_like_one_process(two_ranks, device, conversion, counts):
    assert_trains_like_one_process(two_ranks, conversion, counts, device)


@pytest.mark.gpu
def test_nccl_with_one_rank():
    with ranks(1, "nccl") as run:
        for conversion in CONVERSIONS:
            assert_trains_like_one_process(run, conversion, (150,), torch.device("cuda"))


def on_rank_count_collectives(conversion, inputs, device):
    model, x = CONVERSIONS[conversion](Network()).to(device), inputs[dist.get_rank()].to(device)
    with Collectives() as collectives:
        loss = summed_loss(model(x))
        forward = collectives.take()
        loss.backward()
        backward = collectives.take()
        with torch.no_grad():
            model(x)
        without_grad = collectives.take()
        model.eval()(x)
        return forward, backward, without_grad, collectives.take()


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_one_collective_each_way_and_none_in_eval_mode(two_ranks, device, conversion):
    counts = two_ranks(on_rank_count_collectives, conversion, scans((40, 0)), device)
    assert counts == [(Network.NORMS, Network.NORMS, Network.NORMS, 0)] * 2


def test_without_a_group_it_is_batch_norm(device):
    x = torch.randn(9, 4).to(device)
    assert torch.equal(sp.nn.SyncBatchNorm(4).to(device)(x), sp.nn.BatchNorm(4).to(device)(x))


@pytest.mark.parametrize("stats_mode", ["default", "N"])
def test_mmcv_weights_ranks_equally_or_by_their_length(two_ranks, device, stats_mode):
    norm = random_norm(mmcv.SyncBatchNorm, 3, momentum=1, stats_mode=stats_mode)
    inputs = [torch.randn(2, 3, 7), 3 + 2 * torch.randn(6, 3, 4)]
    grads = [torch.randn_like(x) for x in inputs]
    results = two_ranks(on_rank_step, norm, inputs, grads, device)

    shares = (0.5, 0.5) if stats_mode == "default" else (0.25, 0.75)
    exact = [x.double().requires_grad_() for x in inputs]

    def average(parts):
        return sum(share * part.mean((0, 2))[:, None] for share, part in zip(shares, parts, strict=True))

    mean = average(exact)
    variance = average([(x - mean) ** 2 for x in exact])
    expected = [
        (x - mean) / (variance + 1e-5).sqrt() * norm.weight[:, None] + norm.bias[:, None] for x in exact
    ]
    torch.autograd.backward(expected, [grad.double() for grad in grads])
    for rank, (out, x_grad, _, _, after) in enumerate(results):
        assert_close(out, expected[rank])
        assert_close(x_grad, exact[rank].grad)
        assert_close(after.running_mean, mean[:, 0])
        assert_close(after.running_var, variance[:, 0] * 38 / 37)
    assert_close(results[0][2] + results[1][2], norm.weight.grad)


@pytest.mark.parametrize("stats_mode", ["default", "N"])
def test_mmcv_gives_an_empty_rank_no_weight(two_ranks, device, stats_mode):
    norm, batch = random_norm(mmcv.SyncBatchNorm, 3, stats_mode=stats_mode), uneven((0, 5), (3, 2))
    assert_like_one_norm(two_ranks(on_rank_step, norm, *batch, device), norm, *batch)


def penalty_gradient(norm, rows):
    rows = rows.clone().requires_grad_()
    (slope,) = torch.autograd.grad(norm(rows).sin().sum(), rows, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), rows)[0]


def on_rank_differentiate_twice_and_compile(parts):
    rows, norm = parts[dist.get_rank()], sp.nn.SyncBatchNorm(3)
    twice = penalty_gradient(norm, rows)
    if torch.__version__ >= "2.11":
        torch.library.opcheck(
            torch.ops.sparsepool.sum_over_ranks, (torch.ones(3), dist.group.WORLD.group_name)
        )
        norm = torch.compile(norm, fullgraph=True, dynamic=True, backend="aot_eager")
    return twice, torch.autograd.grad(norm(rows.requires_grad_()).sin().sum(), rows)[0]


def test_second_derivatives_and_the_compiler_see_all_ranks(two_ranks):
    rows, norm = torch.randn(12, 3), torch.nn.BatchNorm1d(3).double()
    found = two_ranks(on_rank_differentiate_twice_and_compile, [rows[:5].clone(), rows[5:].clone()])
    twice, once = map(torch.cat, zip(*found, strict=True))
    rows = rows.double().requires_grad_()
    assert_close(twice, penalty_gradient(norm, rows.detach()))
    assert_close(once, torch.autograd.grad(norm(rows).sin().sum(), rows)[0])

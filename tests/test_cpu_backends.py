"""The other tests run the processor's best instruction set. These run each one, and vary the threads."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from sites import random_coords
from tolerance import assert_close

import sparsepool as sp
from sparsepool import functional as F
from sparsepool.kernels import backends

SHAPE = (20, 18, 16)


def fused_block(x, parameter, training):
    # An identity convolution rounds nothing, so every type agrees on what the ReLU lets through.
    rows, channels = x.features.shape
    conv = sp.nn.SubmanifoldConv3d(channels, channels, 1, bias=False).to(x.features.dtype)
    conv.weight.data = torch.eye(channels).to(conv.weight).view_as(conv.weight)
    norm = sp.nn.BatchNorm(channels).to(x.features.dtype)
    with torch.set_grad_enabled(training):
        return sp.nn.ConvBlock(conv, norm).train(training)(x, x.with_features(parameter(rows, channels)))


# Each takes a SparseTensor, its channel count, and a function that makes a parameter of a given shape.
OPERATORS = {
    "submanifold": lambda x, c, p: F.submanifold_conv(x, p(c + 3, 3, 3, 3, c), p(c + 3)),
    "strided": lambda x, c, p: F.conv(x, p(c, 3, 2, 3, c), stride=2, padding=1, dilation=(1, 1, 2)),
    "transposed": lambda x, c, p: F.conv_transpose(x, p(2, 1, 2, 2, c), stride=2),
    "depthwise": lambda x, c, p: F.submanifold_conv(x, p(c, 3, 3, 3, 1), groups=c),
    "batch_norm": lambda x, c, p: F.batch_norm(x, None, None, p(c), p(c), training=True),
    "training_block": lambda x, c, p: fused_block(x, p, training=True),
    "inference_block": lambda x, c, p: fused_block(x, p, training=False),
    "max_pool": lambda x, c, p: F.max_pool(x, 3, 2),
    "avg_pool": lambda x, c, p: F.avg_pool(x, 2),
    "active_pooling": lambda x, c, p: F.active_pooling(x),
    "local_response_norm": lambda x, c, p: F.local_response_norm(x, 4, alpha=0.5),
    "softmax_focal_loss": lambda x, c, p: F.softmax_focal_loss(
        x, x.coords[:, 1].long() % c, reduction="none"
    ),
    "sigmoid_focal_loss": lambda x, c, p: F.sigmoid_focal_loss(x, (x.features > 1).to(x.features.dtype)),
    "psa_mask": lambda x, c, p: F.psa_mask(p(c, 15, 7, 9), "collect", (3, 5)),
}


def results(operator, rows, channels, dtype):
    """The output and every gradient, from numbers that are the same in each type."""
    generator, leaves = torch.Generator().manual_seed(0), []

    def numbers(shape):
        return (torch.randint(-127, 128, shape, generator=generator) / 64).to(dtype)

    def parameter(*shape):
        leaves.append(numbers(shape).requires_grad_())
        return leaves[-1]

    torch.manual_seed(0)
    x = sp.SparseTensor(parameter(rows, channels), random_coords(rows, SHAPE), SHAPE)
    y = OPERATORS[operator](x, channels, parameter)
    y = getattr(y, "features", y)
    if y.requires_grad:
        y.backward(numbers(y.shape))
    return [y.detach(), *(leaf.grad for leaf in leaves if leaf.grad is not None)]


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.fixture(params=backends.INSTRUCTION_SETS)
def instruction_set(request):
    if backends.cpu_backend(request.param) != request.param:
        pytest.skip(f"{request.param} is not built, or this processor lacks it")
    with backends.switched(cpu=request.param, portable=False):
        yield


@pytest.mark.parametrize("channels", [3, 45, 64])
@pytest.mark.parametrize("operator", OPERATORS)
def test_every_instruction_set_matches_float64(instruction_set, operator, channels, dtype):
    actual, expected = (results(operator, 700, channels, kind) for kind in (dtype, torch.float64))
    for ours, exact in zip(actual, expected, strict=True):
        assert_close(ours, exact, dtype)


@pytest.mark.parametrize("operator", OPERATORS)
def test_the_thread_count_changes_no_bit(instruction_set, operator):
    runs = []
    for count in 1, 3:
        with threads(count):
            runs.append(results(operator, 7000, 21, torch.float32))
    for one, three in zip(*runs, strict=True):
        assert torch.equal(one, three)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value_is_read_and_rounded_as_in_torch(instruction_set, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)[:, None]
    x = sp.SparseTensor(values, torch.nn.functional.pad(torch.arange(2**16)[:, None], (1, 0)))
    for factor in 1.0, 1.5, 0.375:
        y = F.submanifold_conv(x, torch.full((1, 1, 1), factor, dtype=dtype)).features
        torch.testing.assert_close(y, (values.float() * factor).to(dtype), rtol=0, atol=0, equal_nan=True)


def test_an_unknown_instruction_set_is_refused():
    with backends.switched(cpu="sse"), pytest.raises(ValueError, match="SPARSEPOOL_CPU is 'sse'"):
        backends.describe()


CONVOLUTION = """
import os, torch, sparsepool as sp
torch.set_num_threads(1)
torch.set_grad_enabled(False)
x, weight = sp.SparseTensor.from_dense(torch.ones(1, 4, 5000)), torch.ones(4, 3, 4)
def convolve(*_):
    return sp.functional.submanifold_conv(x, weight).features[1, 0].item()
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, fork and OpenMP")


def printed_by(script):
    command = [sys.executable, "-c", CONVOLUTION + script]
    folder = Path(sp.__file__).parents[1]
    return subprocess.check_output(command, cwd=folder, text=True, timeout=300).split()


@on_linux
def test_kernels_start_as_many_threads_as_torch_is_told():
    script = """
for count in 1, 3, 5:
    torch.set_num_threads(count)
    before = set(os.listdir("/proc/self/task"))
    convolve()
    print(len(set(os.listdir("/proc/self/task")) - before))
"""
    assert printed_by(script) == ["0", "2", "2"]


@on_linux
def test_a_forked_worker_does_not_wait_for_its_parents_threads():
    script = """
torch.set_num_threads(3)
options = dict(collate_fn=convolve, num_workers=1, multiprocessing_context="fork", timeout=120)
print(convolve(), *torch.utils.data.DataLoader([0], **options))
"""
    assert printed_by(script) == ["12.0", "12.0"]

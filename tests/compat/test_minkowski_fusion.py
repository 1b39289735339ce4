"""In inference a convolution waits for the norm, sum and ReLU after it. No program may be able to tell."""

import copy
import operator
import pickle
import random

import pytest
import torch
from sites import random_coords
from tolerance import assert_close

from sparsepool.compat import minkowski as ME
from sparsepool.compat.minkowski import _deferred
from sparsepool.compat.minkowski.modules.resnet_block import BasicBlock, Bottleneck


@pytest.fixture(autouse=True)
def small_layers_wait_too(monkeypatch):
    monkeypatch.setattr(_deferred, "_LEAST_VALUES", 0)


def scan(device):
    return ME.SparseTensor(torch.randn(60, 4), random_coords(60, (8, 8)), device=device)


class OwnBlock(BasicBlock):
    def forward(self, x):
        out = self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x)))))
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("kind", [BasicBlock, Bottleneck])
def test_the_librarys_blocks_fuse_unless_a_hook_could_tell(device, kind, stride, training, monkeypatch):
    shortcut = ME.MinkowskiConvolution(4, 3 * kind.expansion, 1, stride, dimension=2)
    fused, x = kind(4, 3, stride, downsample=shortcut, dimension=2).to(device).train(training), scan(device)
    hooked, seen, calls, forward = copy.deepcopy(fused), [], [], ME.MinkowskiBatchNorm.forward
    hooked.relu.register_forward_hook(lambda *_: seen.append(1))
    monkeypatch.setattr(ME.MinkowskiBatchNorm, "forward", lambda *args: calls.append(1) or forward(*args))
    found = []
    for block in fused, hooked:
        out = block(x).F
        found.append([out, *torch.autograd.grad(out.square().sum(), [*block.parameters()]), *block.buffers()])
        assert len(calls) == len(seen)
    assert len(seen) == (2 if kind is BasicBlock else 3)
    for actual, expected in zip(*found, strict=True):
        assert_close(actual, expected, torch.float32)


def test_a_blocks_shortcut_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="the same coordinate_map_key"):
        BasicBlock(4, 4, stride=2, dimension=2)(scan("cpu"))
    with pytest.raises(RuntimeError, match="must match"):
        BasicBlock(4, 8, dimension=2)(scan("cpu"))


def test_a_block_has_one_pass_for_each_convolution(device, monkeypatch):
    passes, run = [], _deferred._Work.run

    def counted(work, relu):
        passes.append((*(part is not None for part in (work.convolution, work.norm, work.residual)), relu))
        return run(work, relu)

    monkeypatch.setattr(_deferred._Work, "run", counted)
    stem = [ME.MinkowskiConvolution(4, 8, 3, dimension=2), ME.MinkowskiBatchNorm(8), ME.MinkowskiReLU()]
    model, x = torch.nn.Sequential(*stem, OwnBlock(8, 8, dimension=2)).to(device).eval(), scan(device)
    expected = model(x).F
    assert not passes
    with torch.inference_mode():
        assert_close(model(x).F, expected)
    # The stem's input is the caller's own, so that convolution cannot wait.
    assert passes == [(False, True, False, True), (True, True, False, True), (True, True, True, True)]


@pytest.mark.gpu
@pytest.mark.parametrize(("least", "passes"), [(60 * 8, 2), (60 * 8 + 1, 0)])
def test_on_a_gpu_only_large_layers_wait(least, passes, monkeypatch):
    runs, run = [], _deferred._Work.run
    monkeypatch.setattr(_deferred._Work, "run", lambda *args: runs.append(args) or run(*args))
    monkeypatch.setattr(_deferred, "_LEAST_VALUES", least)
    layers = [ME.MinkowskiConvolution(4, 8, 3, dimension=2), OwnBlock(8, 8, dimension=2)]
    layers.append(OwnBlock(8, 4, downsample=ME.MinkowskiConvolution(8, 4, 1, dimension=2), dimension=2))
    model, x = torch.nn.Sequential(*layers).cuda().eval(), scan("cuda")
    expected = model(x).F
    with torch.no_grad():
        assert_close(model(x).F, expected)
    assert len(runs) == passes


def run_program(seed, device):
    """Layers, in-place operations and writes in a random order. Gives every tensor's features at the end."""
    torch.manual_seed(seed)
    rng, tensors, taken = random.Random(seed), [scan(device)], []
    conv = ME.MinkowskiConvolution(4, 4, 3, bias=seed % 2, dimension=2).to(device).requires_grad_(False)
    norm = ME.MinkowskiBatchNorm(4, affine=seed % 3 > 0).to(device).eval().requires_grad_(False)
    norm.bn.running_mean.normal_()  # Or `norm(x) - x` would be rounding alone.
    steps = [
        *[lambda x, _: conv(x), lambda x, _: norm(x), lambda x, _: norm(conv(x))] * 2,
        lambda x, _: ME.MinkowskiReLU(inplace=True)(x),
        lambda x, _: ME.MinkowskiFunctional.relu(x),
        *[operator.add, operator.iadd] * 2,
        operator.isub,
        lambda x, _: conv(conv(x)),
        lambda x, _: ME.sum(x),
        lambda x, other: ME.sum(x, other),
        lambda x, _: [each.mul_(-0.9) for each in conv.parameters()],
        lambda x, _: copy.copy(x),
        lambda x, _: copy.deepcopy(x).F.zero_(),
        lambda x, other: other.F.mul_(-0.5),
        lambda x, other: taken.append(other.F),
        lambda x, _: [each.add_(1) for each in taken],
        lambda x, _: [each.add_(0.25) for each in norm.state_dict().values() if each.is_floating_point()],
    ]
    for _ in range(14):
        result = rng.choice(steps)(rng.choice(tensors[-2:]), rng.choice(tensors[-4:]))
        tensors += [result] * isinstance(result, ME.SparseTensor)
    return [x.F for x in tensors] + taken


def test_random_programs_give_what_they_give_with_gradients_on(device):
    for seed in range(150):
        with torch.no_grad():
            deferred = run_program(seed, device)
        for actual, expected in zip(deferred, run_program(seed, device), strict=True):
            assert_close(actual, expected)


def writing_to_the_residual(conv, norm, x):
    residual, y = conv(x), norm(conv(x))
    y += residual
    residual.F.zero_()
    return y


def writing_through_a_twin(conv, norm, x):
    y = norm(conv(x))
    twin, features = ME.MinkowskiReLU(inplace=True)(y), y.F
    result = norm(twin)
    features.zero_()
    return result


def writing_to_the_input(conv, norm, x):
    first = conv(x)
    y = norm(conv(first))
    first.F.zero_()
    return y


def loading_other_weights(conv, norm, x):
    conv, norm = copy.deepcopy((conv, norm))
    y = norm(conv(conv(x)))
    for each in *conv.parameters(), *norm.parameters(), *norm.buffers():
        each.data.add_(1)
    return y


def turning_autocast_on(conv, norm, x):
    y = norm(conv(conv(x)))
    with torch.autocast(x.device.type, torch.bfloat16):
        assert y.F.dtype == torch.float32
    return y


def pickling(conv, norm, x):
    return pickle.loads(pickle.dumps(norm(conv(conv(x)))))


@pytest.mark.parametrize(
    "program",
    [
        writing_to_the_residual,
        writing_through_a_twin,
        writing_to_the_input,
        loading_other_weights,
        turning_autocast_on,
        pickling,
    ],
)
def test_what_comes_later_leaves_a_waiting_result_alone(device, program):
    layers = (
        ME.MinkowskiConvolution(4, 4, 3, dimension=2).to(device),
        ME.MinkowskiBatchNorm(4).to(device).eval(),
    )
    expected = program(*layers, x := scan(device)).F
    with torch.no_grad():
        assert_close(program(*layers, x).F, expected)


def test_a_result_keeps_the_type_of_the_autocast_that_it_was_asked_for_in(device):
    conv, x = ME.MinkowskiConvolution(4, 4, 3, dimension=2).to(device), scan(device)
    with torch.autocast(device.type, torch.bfloat16):
        expected = conv(conv(x)).F
        with torch.no_grad():
            y = conv(conv(x))
    assert torch.equal(y.F, expected) and y.dtype == torch.bfloat16


@pytest.mark.gpu
def test_a_result_can_be_read_on_another_stream():
    conv, norm = ME.MinkowskiConvolution(4, 4, 3, dimension=2).cuda(), ME.MinkowskiBatchNorm(4).cuda().eval()
    expected, side = norm(conv(conv(x := scan("cuda")))).F, torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), torch.no_grad():
        torch.cuda._sleep(10**8)
        y = norm(conv(conv(x)))
    assert_close(y.F, expected)


def test_a_result_of_inference_can_be_trained_on(device):
    conv, norm = ME.MinkowskiConvolution(4, 4, 3, dimension=2).to(device), ME.MinkowskiBatchNorm(4).to(device)
    x, grads = scan(device), []
    for mode in torch.no_grad, torch.enable_grad:
        with mode():
            y = norm.eval()(conv(x))
        y = y if mode is torch.no_grad else y.detach()
        grads.append(torch.autograd.grad(conv(y).F.square().sum(), conv.kernel)[0])
    assert_close(*grads)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="one graph needs torch 2.11")
@torch.no_grad()
def test_a_compiled_function_takes_a_result_that_waits():
    conv, norm = ME.MinkowskiConvolution(4, 4, 3, dimension=2), ME.MinkowskiBatchNorm(4).eval()
    twice, x = torch.compile(lambda y: y.F * 2, backend="eager", fullgraph=True), scan("cpu")
    assert_close(twice(norm(conv(conv(x)))), 2 * norm.bn(conv(conv(x)).F))


@torch.no_grad()
def test_a_norm_that_does_not_fit_fails_where_it_is_called():
    y = ME.MinkowskiConvolution(4, 4, 3, dimension=2)(scan("cpu"))
    with pytest.raises(ValueError, match=r"running_mean is \[5\]; expected \[4\]"):
        ME.MinkowskiBatchNorm(5).eval()(y)

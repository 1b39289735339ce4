import copy

import pytest
import torch
from dense import exact
from sites import line, random_tensor
from tolerance import assert_close

import sparsepool as sp
from sparsepool.compat import spconv


def norm_and_twin(channels, device, **options):
    """Ours with random state, and torch's with the same in float64."""
    norm = sp.nn.BatchNorm(channels, **options)
    for tensor in norm.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2)
    return norm.to(device), copy.deepcopy(norm.state).cpu().double()


@pytest.mark.parametrize(
    "shape",
    [
        (129, 1),
        (129, 3),
        (9, 20),
        (1000, 96),
        (129, 100),
        (700, 520),
        (40_000, 136),
        (9, 17_001),
        (4, 6, 5, 7),
    ],
    ids=str,
)
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_matches_torch(device, dtype, training, shape):
    norm, twin = (module.train(training) for module in norm_and_twin(shape[1], device))
    x = (torch.randn(shape) * 2 + 1).to(device, dtype).requires_grad_()
    grad = torch.randn(shape).to(device, dtype)
    exact_x = exact(x)
    y, expected = norm(x), twin(exact_x.view(*shape[:2], -1)).view(shape)
    y.backward(grad)
    expected.backward(grad.cpu().double())
    assert y.dtype == dtype
    assert_close(y, expected)
    assert_close(x.grad, exact_x.grad)
    for name in "weight", "bias":
        assert_close(getattr(norm, name).grad, getattr(twin, name).grad)
    for name in "running_mean", "running_var":
        assert_close(getattr(norm, name), getattr(twin, name))
    assert norm.num_batches_tracked.item() == training


@pytest.mark.parametrize(
    "options", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_options_mean_what_they_do_in_torch(device, options):
    norm, twin = norm_and_twin(300, device, **options)
    for training in True, True, True, False:
        x = torch.randn(50, 300)
        assert_close(norm.train(training)(x.to(device)), twin.train(training)(x.double()))


@pytest.mark.parametrize("first_row", [1000.0, 0.0])
def test_variance_is_right_when_the_mean_dwarfs_the_spread(device, first_row):
    x = torch.randn(200_000, 3) + 1000
    x[0] = first_row
    norm = sp.nn.BatchNorm(3, momentum=1.0, device=device)
    norm(x.to(device))
    assert_close(norm.running_var, x.double().var(0))


@pytest.mark.parametrize("rows", [0, 1])
def test_a_single_row_gives_the_bias_and_leaves_the_statistics(device, rows):
    norm, twin = norm_and_twin(3, device)
    x = random_tensor(rows, 3, (4,), device)
    y = norm(x).features
    y.sum().backward()
    assert torch.equal(y, norm.bias.expand(rows, 3))
    assert not x.features.grad.any()
    assert not norm.weight.grad.any()
    for name, value in twin.state_dict().items():
        assert torch.equal(getattr(norm, name).cpu().double(), value.double())


def test_two_runs_give_the_same_bits(device, dtype):
    x = torch.randn(50_000, 24).to(device, dtype).requires_grad_()
    norm = sp.nn.BatchNorm(24, device=device)

    def results():
        y = norm(x)
        return y, *torch.autograd.grad(y, [x, *norm.parameters()], x.detach().sin())

    assert all(map(torch.equal, results(), results()))


def test_state_reads_through_and_flat_keys_load():
    theirs = torch.nn.Sequential(torch.nn.BatchNorm1d(3))
    theirs(torch.randn(9, 3))
    ours = sp.nn.Sequential(sp.nn.BatchNorm(3))
    ours.load_state_dict(theirs.state_dict())
    assert torch.equal(ours[0].running_var, theirs[0].running_var)
    assert ours[0].num_batches_tracked == 1
    ours[0].momentum = 0.5
    assert ours[0].state.momentum == 0.5


def test_convert_keeps_parameters_modes_and_keys():
    model = torch.nn.Sequential(sp.nn.BatchNorm(3, eps=0.5), torch.nn.BatchNorm2d(3, affine=False).eval())
    keys, parameters = list(model.state_dict()), list(model.parameters())
    for _ in range(2):
        model = sp.nn.SyncBatchNorm.convert(model)
        assert all(isinstance(norm, sp.nn.SyncBatchNorm) for norm in model)
        assert [(norm.training, norm.eps) for norm in model] == [(True, 0.5), (False, 1e-5)]
        assert list(model.state_dict()) == keys
        assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
        model.load_state_dict(model.state_dict())


def test_the_function_updates_the_statistics_it_is_given(device):
    x = torch.tensor([[0.0], [2], [4], [6], [8], [10]], device=device)
    mean, variance = torch.zeros(1, device=device), torch.ones(1, device=device)
    sp.functional.batch_norm(x, mean, variance, training=True)
    assert [mean.item(), variance.item()] == pytest.approx([0.5, 2.3])


@pytest.mark.parametrize(
    "x, error, message",
    [
        (torch.ones(5, 4), ValueError, r"expected \[4\]"),
        (torch.ones(3), ValueError, r"\[N, C\]"),
        (torch.ones(5, 3, dtype=torch.int64), TypeError, "floating-point"),
        (torch.ones(5, 3, device="meta"), ValueError, "expected meta"),
    ],
)
def test_bad_input_is_refused_before_the_statistics_move(x, error, message):
    norm = sp.nn.BatchNorm(3)
    with pytest.raises(error, match=message):
        norm(x)
    assert not norm.running_mean.any()
    assert norm.num_batches_tracked == 0


VECTORS = ["running_mean", "running_var", "weight", "bias"]


@pytest.mark.parametrize("name", VECTORS)
@pytest.mark.parametrize(
    "spoil, error",
    [
        (lambda vector: vector[:2], ValueError),
        (lambda vector: vector[:, None], ValueError),
        (lambda vector: vector.to("meta"), ValueError),
        (torch.Tensor.to_sparse, TypeError),
        (torch.Tensor.double, TypeError),
        (torch.Tensor.int, TypeError),
        (torch.Tensor.tolist, TypeError),
    ],
)
def test_one_bad_vector_among_good_ones_is_named(device, name, spoil, error):
    vectors = dict(zip(VECTORS, torch.ones(4, 3, device=device), strict=True))
    with pytest.raises(error, match=name):
        sp.functional.batch_norm(torch.ones(5, 3, device=device), **vectors | {name: spoil(vectors[name])})


def test_a_strided_weight_is_read_by_its_stride(device):
    ones, weight = torch.ones(3, device=device), torch.arange(6.0, device=device)[::2]
    out = sp.functional.batch_norm(ones[None], 0 * ones, ones, weight, 0 * ones, eps=0)
    assert_close(out[0], weight)


@pytest.mark.parametrize("kind", [sp.nn.BatchNorm, sp.nn.SyncBatchNorm])
def test_a_hook_on_the_child_fires(kind):
    norm, x, seen = kind(1), line([1, 2, 3]), []
    model = sp.nn.Sequential(sp.nn.SubmanifoldConv1d(1, 1, 1), norm, torch.nn.ReLU())
    expected = model(x).features
    norm.state.register_forward_hook(lambda _, inputs, out: seen.append(out.shape))
    assert_close(model(x).features, expected)
    norm(x)
    assert seen == [(3, 1)] * 2
    planes = torch.randn(2, 1, 3, 4)
    assert_close(norm(planes), torch.nn.BatchNorm2d(1)(planes))


def test_converted_norms_name_their_parameters_as_their_state_and_take_their_own_tensors():
    model = torch.nn.ModuleList([sp.nn.BatchNorm(1), torch.nn.BatchNorm1d(1), spconv.SparseBatchNorm(1)])
    names, x = list(dict(model.named_parameters())), line([1, 3])
    for _ in range(2):
        model = sp.nn.SyncBatchNorm.convert(model)
        assert list(dict(model.named_parameters())) == names
        assert set(model.state_dict()) == {*names, *dict(model.named_buffers())}
        for run in model[2], spconv.SparseSequential(model[2]):
            y = run(spconv.SparseConvTensor(x.features, x.coords, [2], 1))
            assert y.features.flatten().tolist() == pytest.approx([-1, 1], abs=1e-4)


def test_convert_refuses_to_drop_a_forward():
    class Doubled(torch.nn.BatchNorm1d):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(TypeError, match="Doubled has a forward of its own"):
        sp.nn.SyncBatchNorm.convert(Doubled(3))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 8), (3000, 54), (2000, 264)], ids=str)
def test_one_launch_and_two_give_the_same_bits(dtype, shape, monkeypatch):
    """With a count of real rows, as in a graph, the kernels take two."""
    x = torch.randn(shape, device="cuda", dtype=dtype) + 3
    found = []
    for count in None, torch.tensor(shape[:1], dtype=torch.int32, device="cuda"):
        monkeypatch.setattr("sparsepool.kernels.batch_norm.count_of", lambda _, count=count: count)
        norm = sp.nn.BatchNorm(shape[1], momentum=None, device="cuda")
        found.append([norm(x), norm(2 * x), *norm.buffers()])
    torch.testing.assert_close(*found, rtol=0, atol=0)

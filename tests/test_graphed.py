"""`sp.graphed` against the plain model: in CUDA graphs, and on the CPU in their imitation."""

import copy
import gc
import pickle
import random
import warnings
import weakref

import numpy as np
import pytest
import tapes
import torch
from marks import WHERE
from networks import Layers
from sites import random_coords
from tolerance import assert_close
from torch import nn
from torch.utils.checkpoint import checkpoint

import sparsepool as sp
import sparsepool.functional as SF
from sparsepool.compat import minkowski as ME
from sparsepool.compat import sparseconvnet as scn
from sparsepool.compat import spconv
from sparsepool.compat.minkowski.modules.resnet_block import BasicBlock
from sparsepool.data import synthetic_room
from sparsepool.graphs.replay import Replay


@pytest.fixture(params=WHERE)
def device(request, monkeypatch):
    if request.param == "cpu":
        tapes.install(monkeypatch)
    return torch.device(request.param)


@pytest.fixture
def counts(monkeypatch):
    """How often a model has been captured, and replayed."""
    counts = {"capture": 0, "result": 0}

    def counting(name, method):
        def counted(*args):
            counts[name] += 1
            return method(*args)

        return counted

    for name in counts:
        monkeypatch.setattr(Replay, name, counting(name, getattr(Replay, name)))
    return counts


def scan(rows, device, shape=(48, 48), batch_size=2, channels=3):
    features, coords = torch.randn(rows, channels), random_coords(rows, shape, batch_size)
    return sp.SparseTensor(features.to(device).requires_grad_(), coords.to(device), shape, batch_size)


def features_of(result):
    return getattr(result, "features", result)


class Twins:
    """A plain model, and a graphed copy of it."""

    def __init__(self, model, device):
        self.plain = model.to(device)
        self.inner = copy.deepcopy(model)
        self.graphed = sp.graphed(self.inner)

    def both(self, change):
        change(self.plain), change(self.inner)

    def check(self, x, *others, dtype=torch.float32):
        """Outputs, gradients and statistics must agree. Returns the two outputs."""
        outputs, values = [], []
        for model in self.plain, self.graphed:
            outputs.append(model(x() if callable(x) else x, *others))
            out, grads = features_of(outputs[-1]), []
            if out.requires_grad:
                given = [] if callable(x) else [x.features, *others]
                leaves = [
                    each for each in (*given, *model.parameters()) if getattr(each, "requires_grad", False)
                ]
                grads = torch.autograd.grad(out.float().sin().sum(), leaves)
            values.append([out, torch.cat([each.flatten() for each in grads or [out]]), *model.buffers()])
        for expected, actual in zip(*values, strict=True):
            assert_close(actual, expected, dtype)
        return outputs


class Applying(nn.Module):
    """A layer, a function of its output, and a linear layer."""

    def __init__(self, function):
        super().__init__()
        self.conv, self.head, self.function = (
            sp.nn.SubmanifoldConv2d(3, 8, 3, bias=False),
            nn.Linear(8, 2),
            function,
        )
        self.norm, self.extra = nn.BatchNorm1d(8), nn.Parameter(torch.randn(8, 8))
        self.register_buffer("table", torch.randn(48, 8))

    def forward(self, x, *others):
        y = self.conv(x)
        y = y.with_features(self.norm(y.features @ self.extra))
        return self.head(features_of(self.function(self, y, *others)))


def small():
    return Applying(lambda self, y: y.features.relu())


def test_every_layer_follows_new_sites_with_one_capture(device, counts):
    twins = Twins(Layers(), device)
    for rows in 900, 700, 1100, 40, 1000:
        expected, actual = twins.check(scan(rows, device))
        assert torch.equal(actual.coords, expected.coords)
    assert counts == {"capture": 1, "result": 5}


def test_the_unet_trains_as_the_plain_one_does(device, counts):
    twins = Twins(sp.models.UNet(3, 5, widths=(16, 24, 24, 16), depths=(1, 1, 1, 1)), device)
    for rows, cells in (1500, 16), (1300, 15), (4000, 20), (1400, 17):
        twins.check(scan(rows, device, (cells,) * 3))
        twins.both(lambda model: [weight.data.mul_(1.1) for weight in model.parameters()])
    assert counts == {"capture": 2, "result": 4}
    assert twins.inner.stem.norm.num_batches_tracked == 4


@pytest.mark.gpu
def test_rounding_does_not_get_a_deep_network_refused(counts):
    """A few hundred sites leave its last level a handful, over which a norm magnifies any difference."""
    model = sp.graphed(sp.models.UNet(3, 5).cuda())
    with torch.autocast("cuda", torch.bfloat16):
        out = model(scan(3000, "cuda", (24, 24, 24))).features
    out.float().sum().backward()
    assert counts == {"capture": 1, "result": 1}


@pytest.mark.parametrize("training", [True, False])
def test_a_deeper_level_may_be_the_one_that_overflows(device, counts, training):
    twins = Twins(
        sp.nn.Sequential(sp.nn.Conv2d(3, 4, 4, 4), sp.nn.BatchNorm(4), sp.nn.Conv2d(4, 4, 5, 1, 2)), device
    )
    twins.both(lambda model: model.train(training))
    close = scan(1000, device, (32, 32))
    for x in sp.SparseTensor(close.features, close.coords, (400, 400), 2), scan(1000, device, (400, 400)):
        expected, actual = twins.check(x)
        assert torch.equal(actual.coords, expected.coords) and actual.spatial_shape == expected.spatial_shape
    assert counts == {"capture": 2, "result": 2}


def test_modes_autocast_and_weights_are_followed(device, counts):
    twins, x = Twins(Layers(), device), scan(600, device)
    for _ in range(2):
        for training in True, False:
            twins.plain.train(training), twins.graphed.train(training)
            twins.check(x)
            with torch.autocast(device.type, torch.bfloat16):
                twins.check(x, dtype=torch.bfloat16)
        with torch.inference_mode():
            twins.check(sp.SparseTensor(x.features.clone(), x.coords.clone(), (48, 48), 2))
        with torch.no_grad():
            twins.check(x)
        state = {name: value * 2 for name, value in twins.plain.state_dict().items()}
        twins.plain.load_state_dict(state), twins.graphed.load_state_dict(state)
    assert counts == {"capture": 5, "result": 12}


CHANGES = {
    "momentum": lambda model: setattr(model.norm, "momentum", 0.7),
    "one mode": lambda model: model.norm.train(not model.training),
    "frozen weight": lambda model: model.conv.weight.requires_grad_(False),
    "new memory": lambda model: setattr(model.extra, "data", model.extra.data * 2),
    "new parameter": lambda model: setattr(model, "extra", nn.Parameter(model.extra * 2)),
    "new buffer": lambda model: setattr(model.norm, "running_mean", model.norm.running_mean + 1),
    "no bias": lambda model: setattr(model.head, "bias", None),
    "new child": lambda model: setattr(model, "head", nn.Tanh()),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("training", [True, False])
def test_a_changed_model_is_captured_again(device, counts, change, training):
    twins = Twins(small().train(training), device)
    twins.check(scan(300, device))
    twins.both(CHANGES[change])
    twins.check(scan(300, device))
    assert counts == {"capture": 2, "result": 2}


def test_a_buffer_that_is_written_in_eval_mode_counts_each_call_once(device):
    twins = Twins(Applying(lambda self, y: y.features + self.table.add_(1)[0]).eval(), device)
    for rows in 300, 300, 2000:
        twins.check(scan(rows, device))


def test_results_and_gradients_outlast_the_next_call(device, counts):
    twins, scans = Twins(Layers(), device), [scan(500, device), scan(450, device)]
    kept = []
    for model in twins.plain, twins.graphed:
        outputs = []
        for x in scans:
            outputs.append(model(x).features)
            outputs[-1].sin().sum().backward()
        kept.append([*outputs, torch.cat([weight.grad.flatten() for weight in model.parameters()])])
    for expected, actual in zip(*kept, strict=True):
        assert_close(actual, expected)
    assert counts["result"] == 2


def test_the_same_scans_give_the_same_bits(device):
    model, scans = Layers().to(device), [scan(rows, device) for rows in (500, 1500, 500)]

    def bits():
        graphed = sp.graphed(copy.deepcopy(model))
        for x in scans:
            out = graphed(x).features
            yield from (out, *torch.autograd.grad(out.sin().sum(), [x.features, *graphed.parameters()]))

    assert all(map(torch.equal, bits(), bits()))


@pytest.mark.gpu
@pytest.mark.large
def test_kernels_that_share_a_multiprocessor_give_the_same_bits_at_every_replay():
    """Each input gradient runs beside a weight gradient, and at this size Hopper's copy engine feeds it."""
    points = torch.from_numpy(synthetic_room(0).points).float().cuda()
    coords = sp.voxelize(points, points, 0.02).tensor.coords[:66_000]
    x = sp.SparseTensor(torch.randn(66_000, 64, device="cuda"), coords)
    blocks = [
        sp.nn.ConvBlock(sp.nn.SubmanifoldConv3d(64, 64, 3, bias=False), sp.nn.BatchNorm(64))
        for _ in range(20)
    ]
    graphed = sp.graphed(sp.nn.Sequential(*blocks).cuda())

    def gradient():
        with torch.autocast("cuda", torch.bfloat16):
            loss = graphed(x).features.float().square().mean()
        return torch.autograd.grad(loss, blocks[0].conv.weight)[0]

    first = gradient()
    assert sum(not torch.equal(gradient(), first) for _ in range(1000)) == 0


def test_our_layers_give_the_plain_bits_whatever_came_before(device):
    block = sp.nn.ConvBlock(sp.nn.SubmanifoldConv2d(3, 16, 3), sp.nn.BatchNorm(16))
    model = sp.nn.Sequential(block, sp.nn.Conv2d(16, 16, 2, 2), sp.nn.BatchNorm(16)).to(device)
    graphed, x = sp.graphed(model), scan(9000, device, (300, 300))
    with torch.no_grad():
        graphed(scan(60_000, device, (300, 300)))
        assert torch.equal(graphed(x).features, model(x).features)


def test_two_forwards_before_one_backward(device, counts):
    twins, first, second = Twins(small(), device), scan(300, device), scan(200, device)
    for model in twins.plain, twins.graphed:
        loss = model(first).sin().sum()
        with torch.no_grad():
            model(second)
        (loss + model(second).sin().sum()).backward()
    assert_close(twins.inner.conv.weight.grad, twins.plain.conv.weight.grad)
    assert_close(twins.inner.norm.running_var, twins.plain.norm.running_var)
    assert counts["result"] == 1

    twins.graphed(first)  # A result that nobody keeps holds nothing up.
    twins.graphed(first)
    assert counts["result"] == 3


def test_a_backward_that_cannot_be_right_is_refused(device):
    model = sp.graphed(small().to(device))
    loss = model(scan(300, device)).sum()
    with pytest.raises(RuntimeError, match="without create_graph"):
        torch.autograd.grad(loss, model.extra, create_graph=True)
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="one backward pass for each call"):
        loss.backward()
    for weight in model.extra, model.table:
        loss = model(scan(300, device)).sum()
        with torch.no_grad():
            weight.add_(1)
        with pytest.raises(RuntimeError, match="changed in place"):
            loss.backward()
        del loss


def test_dropout_draws_anew_and_backward_has_its_mask(device, counts):
    model, x = sp.graphed(sp.nn.Sequential(nn.Dropout(0.25)).to(device)), scan(2000, device)
    outputs = []
    for seed in 0, 1, 0:
        torch.manual_seed(seed)
        outputs.append(model(x).features)
        (grad,) = torch.autograd.grad(outputs[-1].sum(), x.features)
        assert_close(grad, (outputs[-1] != 0) / 0.75)
        assert_close(outputs[-1], x.features * grad)
        assert 0.7 < (grad != 0).float().mean() < 0.8
    assert torch.equal(outputs[0], outputs[2]) and not torch.equal(outputs[0], outputs[1])
    assert counts == {"capture": 1, "result": 3}


def profiled(self, y):
    with torch.profiler.record_function("a part"):
        return y.features.tanh()


ROW_WISE = {
    "profiled": profiled,
    "activations": lambda self, y: nn.functional.gelu(
        nn.functional.elu(y.features, inplace=True)
    ).hardshrink(),
    "layer norm": lambda self, y: nn.functional.layer_norm(y.features, [8]),
    "group norm": lambda self, y: nn.functional.group_norm(y.features, 2),
    "unit rows": lambda self, y: nn.functional.normalize(y.features),
    "softmax": lambda self, y: y.features.view(-1, 2, 4).softmax(-1).flatten(1),
    "slices": lambda self, y: torch.cat([y.features[:, 4:], y.features[:, :4].flip(1)], 1),
    "transposed": lambda self, y: (self.extra @ y.features.T).T,
    "new rows": lambda self, y: y.features + y.features.new_ones(len(y.features), 1),
    "coordinates": lambda self, y: y.features + self.table[y.coords[:, 1].long()] * y.coords[:, 2:].sin(),
    "by sample": lambda self, y: y.features * SF.active_pooling(y, "max")[y.coords[:, 0].long()],
    "instance norm": lambda self, y: SF.instance_norm(y),
    "pooled": lambda self, y: SF.active_pooling(y) / SF.active_pooling(y).norm(),
    "dense": lambda self, y: y.dense().movedim(1, -1),
    "same sites": lambda self, y: y + sp.SparseTensor(y.features.tanh(), y.coords.long(), y.spatial_shape, 2),
    "checkpoint": lambda self, y: checkpoint(
        lambda rows: SF.batch_norm(rows, None, None, training=True),
        y.features,
        use_reentrant=False,
        preserve_rng_state=False,
    ),
}


@pytest.mark.parametrize("name", ROW_WISE)
def test_code_that_keeps_rows_apart_is_replayed(device, counts, name):
    twins = Twins(Applying(ROW_WISE[name]), device)
    for rows in 700, 500:
        twins.check(scan(rows, device))
    assert counts == {"capture": 1, "result": 2}


def behind_torchs_back(self, y):
    """As an extension with kernels of its own would."""
    with torch._C._DisableTorchDispatch():
        mean = y.features.detach().abs().mean(0)
    return y.features - 10 * mean


def editing(self, y):
    y.coords[:, 1] += 1
    return y


def with_gradient(function):
    class Changed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, rows: rows.clone())
        backward = staticmethod(lambda ctx, grad: function(grad))

    return lambda self, y: Changed.apply(y.features)


def checkpointed(layer):
    return lambda self, y: checkpoint(layer(self), y.features, use_reentrant=False)


OUTSIDER = torch.ones((), requires_grad=True)
REFUSED = {
    "mean": (lambda self, y: y.features - y.features.mean(0), "aten.mean.* across the rows"),
    "greatest": (lambda self, y: y.features / y.features.max(), "aten.max.* across the rows"),
    "softmax": (lambda self, y: y.features.softmax(0), "softmax.* across the rows"),
    "running sum": (lambda self, y: y.features.cumsum(-2), "cumsum.* across the rows"),
    "roll": (lambda self, y: y.features.roll(1), "roll.* across the rows"),
    "shift": (lambda self, y: nn.functional.pad(y.features, (0, 0, -1, 1)), "pad.* across the rows"),
    "attention": (lambda self, y: y.features @ y.features.T @ y.features, "aten.mm.* across the rows"),
    "reshaped": (lambda self, y: y.features.view(8, -1).T, "view.* across the rows"),
    "other rows": (lambda self, y: y.features[y.coords[:, 1].long()], "index.* across the rows"),
    "least cell": (lambda self, y: y.features * y.coords.amin(0)[1], "amin.* across the rows"),
    "count": (lambda self, y: y.features / len(y.features), "changes with the number of rows|other results"),
    "slight count": (
        lambda self, y: y.features + 1e-3 / len(y.features),
        "add.* changes with the number of rows",
    ),
    "branch": (
        lambda self, y: y.features.relu() if len(y.features) > 2500 else y,
        "changes with the number of rows",
    ),
    "prune": (lambda self, y: SF.prune(y, y.features[:, 0] > 0), "waits for values"),
    "mask": (lambda self, y: y.features[y.features[:, 0] > 0], "waits for values"),
    "item": (lambda self, y: y.features * self.extra[0, 0].item(), "waits for values"),
    "moved sites": (
        lambda self, y: sp.SparseTensor(y.features, y.coords * 2, None, 2),
        "makes sites other than by layers",
    ),
    "edited sites": (editing, "writes to an argument or to coordinates"),
    "loss": (
        lambda self, y: y.features * SF.sigmoid_focal_loss(y.features, y.features.detach() > 0).sum(),
        "a loss over the rows",
    ),
    "root of 0": (lambda self, y: y.features / y.features.square().sum(1, keepdim=True).sqrt(), "not finite"),
    "attribute": (lambda self, y: setattr(self, "last", y) or y, "sets the attribute 'last'"),
    "outsider": (
        lambda self, y: y.features * OUTSIDER.to(y.features.device),
        "not its own|copies between",
    ),
    "python's chance": (lambda self, y: y.features * (random.random() < 2), "random numbers"),
    "numpy's chance": (lambda self, y: y.features * bool(np.random.rand() < 2), "random numbers"),
    "tensor's hook": (lambda self, y: y.features.register_hook(torch.neg) and y, "a hook on a tensor"),
    "mean in backward": (with_gradient(lambda grad: grad - grad.mean(0)), "aten.mean.* across the rows"),
    "count in backward": (with_gradient(lambda grad: grad * len(grad)), "other gradients"),
    "item in backward": (with_gradient(lambda grad: grad / max(1, grad.norm().item())), "waits for values"),
    "dropout again": (checkpointed(lambda self: nn.Dropout()), "random numbers in backward"),
    "torch's norm again": (
        checkpointed(lambda self: self.norm),
        "a checkpoint computes otherwise|across the rows",
    ),
    "unseen": (behind_torchs_back, "gives other results"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_replayed_is_refused_and_changes_nothing(device, name):
    function, fault = REFUSED[name]
    model = Applying(function).to(device)
    state, weights, names = copy.deepcopy(model.state_dict()), list(model.parameters()), set(vars(model))
    with pytest.raises(RuntimeError, match=f"cannot replay this model: .*({fault})"):
        sp.graphed(model)(scan(3000, device))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [*map(id, model.parameters())] == [*map(id, weights)] and set(vars(model)) == names
    Twins(small(), device).check(scan(100, device))


def test_writing_to_an_argument_is_refused(device):
    with pytest.raises(RuntimeError, match="writes to an argument"):
        sp.graphed(sp.nn.Sequential(nn.ReLU(inplace=True)))(scan(100, device))

    class Filling(nn.Module):
        def forward(self, x, results):
            results["twice"] = x + x

    with pytest.raises(RuntimeError, match="writes to an argument"):
        sp.graphed(Filling())(scan(100, device), {})


@pytest.mark.gpu
@pytest.mark.parametrize(
    "function",
    [
        lambda self, y: y.features + y.features.new_tensor([1.0]),
        lambda self, y: y.features[:, [7, 6, 5, 4, 3, 2, 1, 0]],
        lambda self, y: y.features * len(self.extra.tolist()),
        lambda self, y: y.features * bool(torch.rand(()) < 2),
    ],
)
def test_work_of_the_host_is_refused(function):
    with pytest.raises(RuntimeError, match=r"cannot replay this model: .* the host"):
        sp.graphed(Applying(function).cuda())(scan(100, "cuda"))


@pytest.mark.parametrize(
    "function",
    [
        lambda self, y: y.features * (y.spatial_shape[0] % 2 + 1),
        lambda self, y: y.features * (y.spatial_shape[0] / y.spatial_shape[1]),
        lambda self, y: y.dense().movedim(1, -1),
    ],
)
def test_a_model_that_reads_its_grid_gets_a_graph_for_each(device, counts, function):
    twins = Twins(Applying(function), device)
    for shape in (40, 40), (47, 30), (40, 40):
        twins.check(scan(300, device, shape))
    assert counts == {"capture": 2, "result": 3}


def test_a_model_of_the_stand_in_that_reads_its_grid(device, counts):
    class Scaling(nn.Module):
        def forward(self, x):
            return x.features / x.spatial_shape[0]

    twins = Twins(Scaling(), device)
    for x in scan(300, device), scan(300, device, (40, 40)):
        twins.check(spconv.SparseConvTensor(x.features, x.coords, x.spatial_shape, 2))
    assert counts == {"capture": 2, "result": 2}


def test_padding_is_no_bad_index(device):
    twins = Twins(
        Applying(lambda self, y, labels: y.features + nn.functional.embedding(labels - 1, self.table)), device
    )
    twins.check(scan(300, device), torch.randint(1, 49, (300,), device=device))


def test_an_output_that_the_loss_leaves_out_gives_no_gradient(device):
    class Heads(nn.ModuleList):
        def forward(self, x):
            return [head(x.features) for head in self]

    model = Heads([nn.Linear(3, 2), nn.Linear(3, 2)]).to(device)
    graphed, x = sp.graphed(model), scan(300, device)
    for used in 0, 1:
        model.zero_grad()
        graphed(x)[used].sum().backward()
        assert model[1 - used].weight.grad is None
        assert_close(model[used].weight.grad, x.features.sum(0).expand(2, 3))


@torch.inference_mode()
def test_a_model_that_was_built_in_inference_mode(device, counts):
    model, x = small().to(device).eval(), scan(300, device)
    assert_close(sp.graphed(model)(x), model(x))
    assert counts["result"] == 1


class Checkpointing(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant=False)


def test_what_watches_autograd_gets_the_model_itself(device, counts):
    twins = Twins(small(), device)
    with torch.autograd.set_detect_anomaly(True):
        twins.check(scan(300, device))
    if torch.__version__ >= "2.11":
        twins.both(nn.Module.eval)
        twins.graphed = Checkpointing(twins.graphed)
        twins.check(scan(300, device))
    assert counts["result"] == 0


@pytest.mark.gpu
def test_a_number_in_a_tensor_on_the_host_is_followed():
    twins = Twins(Applying(lambda self, y: y.features * self.temperature), "cuda")
    twins.both(lambda model: setattr(model, "temperature", torch.tensor(1.0)))
    for _ in range(2):
        twins.check(scan(300, "cuda"))
        twins.both(lambda model: model.temperature.mul_(0.5))


def test_a_graph_outlives_another_modules(device):
    twins, other = Twins(small(), device), Twins(small(), device)
    x = scan(4000, device)
    x = x.with_features(x.features + 1)  # A mean near 0 would be all rounding.
    twins.check(x), other.check(x)
    del other
    Twins(small(), device).check(x)  # Its capture hands all free memory back.
    twins.check(x)


def test_a_model_that_insists_on_its_grid(device, counts):
    def insisting(self, y):
        assert y.spatial_shape == (48, 48), "another grid"
        return y

    twins = Twins(Applying(insisting), device)
    twins.check(scan(300, device))
    with pytest.raises(AssertionError, match="another grid"):
        twins.graphed(scan(300, device, (40, 40)))


@torch.no_grad()
def test_further_arguments_and_results(device, counts):
    class Many(nn.Module):
        def forward(self, x, rows, *, by_sample, scale):
            return {"sum": [x.with_features(x.features + rows)], "rest": (by_sample * scale, None, "name")}

    model = sp.graphed(Many())
    with pytest.raises(RuntimeError, match="must match the size"):
        model(x := scan(9, device), x.features[:8, :1], by_sample=x.features[:7, 0], scale=2)
    for count, scale in (300, 2), (7, 2), (200, 3):
        x, rows, by_sample = scan(count, device), torch.randn(count, 1).to(device), torch.randn(7).to(device)
        result = model(x, rows, by_sample=by_sample, scale=scale)
        assert (
            torch.equal(result["sum"][0].features, x.features + rows) and result["sum"][0].coords is x.coords
        )
        assert torch.equal(result["rest"][0], by_sample * scale) and result["rest"][1:] == (None, "name")
    assert counts == {"capture": 2, "result": 3}


def test_an_encoder_and_a_decoder_graphed_apart(device, counts):
    down = Twins(sp.nn.Sequential(sp.nn.Conv2d(3, 4, 3, 2, 1), sp.nn.MaxPool2d(2)), device)
    up = Twins(sp.nn.Sequential(sp.nn.Unpool2d(), sp.nn.InverseConv2d(4, 3, 3)), device)
    for rows in 500, 400:
        x = scan(rows, device)
        expected, actual = up.plain(down.plain(x)), up.graphed(down.graphed(x)) + x
        assert_close(actual.features - x.features, expected.features)
        grads = [
            torch.autograd.grad(out.square().sum(), x.features)[0]
            for out in (actual.features - x.features, expected.features)
        ]
        assert_close(*grads)
    assert counts == {"capture": 2, "result": 4}


def test_bad_coordinates_raise_the_usual_errors(device):
    model = sp.graphed(sp.nn.Sequential(sp.nn.Conv2d(3, 4, 8, 8)).to(device))
    model(x := scan(300, device))
    x.coords[0, 1] = 99
    with pytest.raises(ValueError, match="outside spatial_shape"):
        model(x)
    with pytest.raises(ValueError, match="gives the output grid"):
        model(scan(20, device, (4, 4)))
    with pytest.raises(ValueError, match="x has 2 axes and 5 channels"):
        model(scan(20, device, channels=5))
    with pytest.raises(TypeError, match="needs a sparse tensor"):
        model(x.features)
    with pytest.raises(TypeError, match="cannot take or return a set"):
        model(scan(20, device), set())


def test_calls_that_no_graph_suits_go_to_the_model(device, counts):
    twins = Twins(sp.nn.Sequential(sp.nn.Conv2d(3, 4, 48, 48), sp.nn.BatchNorm(4)).eval(), device)
    for x in scan(0, device), scan(1, device), scan(30, device, batch_size=1):
        twins.check(x)
    calls = []
    with twins.inner[0].register_forward_hook(lambda *args: calls.append(args)):
        twins.check(x := scan(30, device))
        with pytest.warns(UserWarning, match="gained nothing in 20 calls.* has a hook"):
            for _ in range(19):
                twins.graphed(x)
    assert len(calls) == 20 and counts["result"] == 0
    twins.check(x)
    twins.both(nn.Module.double)
    twins.check(x.to(torch.float64))
    assert counts["result"] == 1


def test_on_the_cpu_it_calls_the_model(counts):
    model = Applying(lambda self, y, unused: y.features - y.features.mean(0))
    x = scan(100, "cpu")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert all(torch.equal(sp.graphed(model)(x, set()), model(x, set())) for _ in range(2))
    assert counts["capture"] == 0


def test_it_shares_everything_with_the_model():
    class Frozen(Layers):
        def train(self, mode=True):
            super().train(mode).block.eval()
            return self

    model = Frozen()
    graphed = sp.graphed(model)
    assert sp.graphed(graphed) is graphed and graphed.head is model.head
    assert [(name, id(each)) for name, each in graphed.named_parameters()] == [
        (name, id(each)) for name, each in model.named_parameters()
    ]
    assert list(nn.ModuleDict({"net": graphed}).state_dict()) == [f"net.{key}" for key in model.state_dict()]
    nn.ModuleDict({"net": graphed}).load_state_dict(nn.ModuleDict({"net": (other := Layers())}).state_dict())
    assert torch.equal(model.head.weight, other.head.weight)
    assert not graphed.eval().training and not model.training
    assert graphed.train().training and not model.block.training
    graphed.note = "kept"
    assert model.note == "kept" and graphed.half().head.weight.dtype == torch.float16
    for twin in copy.deepcopy(sp.graphed(other)), pickle.loads(pickle.dumps(sp.graphed(other))):
        assert twin.head is not other.head and torch.equal(twin.head.weight, other.head.weight)
    with pytest.raises(TypeError, match="model is a function"):
        sp.graphed(lambda x: x)


def test_its_memory_goes_with_it_without_a_collection(device):
    model = sp.graphed(Layers().to(device))
    gc.disable()
    try:
        model(scan(300, device)).features.sum().backward()
        replay = model._replayer._replays[0][1]
        held = [weakref.ref(each) for each in (replay, replay._run, replay.levels)]
        del model, replay
        assert [each() for each in held] == [None] * 3
    finally:
        gc.enable()


def test_distributed_data_parallel_wraps_it(device, counts, tmp_path):
    twins = Twins(small(), device)
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        twins.plain.extra.register_hook(torch.neg), twins.inner.extra.register_hook(torch.neg)
        wrapped = nn.parallel.DistributedDataParallel(twins.graphed)
        for x in scan(300, device), scan(900, device):
            twins.plain(x).sin().sum().backward(), wrapped(x).sin().sum().backward()
        assert_close(twins.inner.extra.grad, twins.plain.extra.grad)
        assert counts == {"capture": 2, "result": 2}
        with pytest.raises(TypeError, match="wrap the graphed module in that"):
            sp.graphed(wrapped)
        with pytest.raises(RuntimeError, match="talks to other ranks"):
            sp.graphed(sp.nn.SyncBatchNorm.convert(small().to(device)))(x)
    finally:
        torch.distributed.destroy_process_group()


class SpconvClient(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = spconv.SparseSequential(
            spconv.SubMConv2d(3, 8, 3, bias=False, indice_key="same"), nn.BatchNorm1d(8), nn.ReLU()
        )
        self.down, self.norm = (
            spconv.SparseConv2d(8, 8, 3, 2, 1, bias=False, indice_key="down"),
            nn.BatchNorm1d(8),
        )
        self.again, self.mix = (
            spconv.SubMConv2d(8, 8, 3, indice_key="same"),
            spconv.SubMConv2d(8, 8, 1, bias=False),
        )

    def forward(self, x):
        x = self.stem(x)
        rebuilt = spconv.SparseConvTensor(
            x.features + x.indices[:, :1], x.indices, x.spatial_shape, x.batch_size
        )
        y = self.mix(self.down(self.again(x + self.again(rebuilt))))
        return y.replace_feature(self.norm(y.features).relu())


def test_the_spconv_stand_in(device, counts):
    twins, up = Twins(SpconvClient(), device), spconv.SparseInverseConv2d(8, 2, 3, "down").to(device)
    for rows, cells, repeats in (700, 48, 0), (500, 41, 0), (500, 48, 5):
        x = scan(rows, device, (cells, cells))
        coords = torch.cat([x.coords[repeats:], x.coords[rows - repeats :]])
        given = spconv.SparseConvTensor(x.features, coords, x.spatial_shape, 2)
        given.note = torch.ones(3, device=device)
        expected, actual = twins.check(given)
        assert (
            torch.equal(actual.indices, expected.indices) and actual.spatial_shape == expected.spatial_shape
        )
        assert torch.equal(actual.note, given.note) and torch.equal(up(actual).indices, coords)
        assert_close(up(actual).features, up(expected).features)
    assert counts == {"capture": 2, "result": 2}  # It reads its grid's shape.
    with pytest.raises(ValueError, match="outside spatial_shape"):
        twins.graphed(spconv.SparseConvTensor(x.features, x.coords + 1, x.spatial_shape, 3))


class MinkowskiClient(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.block = ME.MinkowskiConvolution(3, 8, 3, dimension=2), BasicBlock(8, 8, dimension=2)
        self.down = ME.MinkowskiConvolution(8, 8, 3, 2, dimension=2)
        self.up, self.pool = (
            ME.MinkowskiConvolutionTranspose(8, 8, 2, 2, dimension=2),
            ME.MinkowskiGlobalAvgPooling(),
        )
        self.spread, self.smooth = ME.MinkowskiBroadcastAddition(), ME.MinkowskiMaxPooling(3, dimension=2)

    def forward(self, x, pooled):
        x = self.stem(x)
        y = ME.cat(self.up(self.block(self.smooth(self.down(x)))), x)
        return self.pool(y) if pooled else self.spread(y, self.pool(y))


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_the_minkowski_stand_in(device, counts, pooled, training):
    twins = Twins(MinkowskiClient().train(training), device)
    for rows in 900, 700:
        points = torch.cat([torch.arange(rows)[:, None] % 2, 40 * torch.rand(rows, 2) - 20], 1).to(device)
        features = torch.randn(rows, 3).to(device)
        fields = [ME.TensorField(features, points) for _ in range(2)]
        with torch.set_grad_enabled(training):
            outputs = twins.check(map(ME.TensorField.sparse, fields).__next__, pooled)
        expected, actual = map(ME.SparseTensor.slice, outputs, fields)
        assert_close(actual.F, expected.F)
        assert torch.equal(outputs[0].C, outputs[1].C)
    assert counts == {"capture": 1, "result": 2}


def test_the_sparseconvnet_stand_in(device, counts):
    body = (
        scn.Sequential().add(scn.SubmanifoldConvolution(2, 3, 8, 3, False)).add(scn.UNet(2, 1, [8, 16, 24]))
    )
    twins, first, last = Twins(body, device), scn.InputLayer(2, 64, mode=4), scn.OutputLayer(2)
    for rows in 900, 700:
        points = torch.cat([torch.randint(40, (rows, 2)), torch.arange(rows)[:, None] % 2], 1)
        features = torch.randn(rows, 3).to(device)
        expected, actual = twins.check(lambda: first([points, features]))  # noqa: B023
        assert_close(last(actual), last(expected))
    assert counts == {"capture": 1, "result": 2}


@pytest.mark.gpu
def test_memory_stays_bounded_as_sizes_vary():
    model = sp.models.UNet(3, 5, widths=(64, 96, 96, 64), depths=(2, 2, 2, 2)).cuda()
    scans = [scan(rows, "cuda", (96, 96, 48)) for rows in (60_000, 90_000, 140_000, 200_000, 70_000, 190_000)]

    def held_after(network):
        model.zero_grad()
        gc.collect(), torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        for x in scans if network is not model else scans[3:4]:
            network(x.with_features(x.features.detach())).features.sum().backward()
        return torch.cuda.memory_reserved() - before

    assert held_after(sp.graphed(model)) <= 1.5 * held_after(model)


@pytest.mark.gpu
def test_calls_on_other_streams():
    twins = Twins(Layers(), "cuda")
    for stream in torch.cuda.Stream(), torch.cuda.current_stream(), torch.cuda.Stream():
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            twins.check(scan(500, "cuda"))

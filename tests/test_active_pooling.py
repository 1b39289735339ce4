import numpy as np
import pytest
import torch
from sites import random_tensor
from tolerance import assert_close

import sparsepool as sp
from sparsepool.functional import active_pooling, broadcast

modes = pytest.mark.parametrize("mode", ["sum", "mean", "max"])


def reference(features, members, mode):
    """Pools each list of rows on its own."""
    reduce = {"sum": lambda x: x.sum(0), "mean": lambda x: x.mean(0), "max": lambda x: x.max(0).values}[mode]
    return torch.stack([reduce(features[rows]) if len(rows) else features[:0].sum(0) for rows in members])


def assert_pools(out, features, members, mode):
    exact = features.detach().cpu().double().requires_grad_()
    expected = reference(exact, members, mode)
    grad = torch.randn_like(out)
    assert out.dtype == features.dtype
    assert_close(out, expected)
    (actual_grad,) = torch.autograd.grad(out, features, grad)
    assert_close(actual_grad, torch.autograd.grad(expected, exact, grad.cpu().double())[0])


def on_samples(features, batch, batch_size=None):
    coords = torch.stack([batch, torch.arange(len(batch))], dim=1)
    return sp.SparseTensor(features, coords.to(features.device), batch_size=batch_size)


def shuffled_samples(sizes):
    batch = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))[torch.randperm(sum(sizes))]
    return batch, [(batch == sample).nonzero()[:, 0] for sample in range(len(sizes))]


@modes
@pytest.mark.parametrize("channels", [1, 3, 20, 96, 100, 264])
def test_matches_pooling_each_sample(device, dtype, mode, channels):
    sizes = [0, 1, 127, 128, 129, 0, 700, 5, 0]
    batch, members = shuffled_samples(sizes)
    features = torch.randn(len(batch), channels).to(device, dtype).requires_grad_()
    assert_pools(sp.nn.ActivePooling(mode)(on_samples(features, batch, len(sizes))), features, members, mode)


@modes
def test_samples_that_span_pieces_of_pieces(device, mode):
    batch, members = shuffled_samples([77, 40_000, 3, 2 * 128**2, 16_500])
    features = torch.randn(len(batch), 4).to(device).requires_grad_()
    x = on_samples(features, batch)
    assert_pools(active_pooling(x, mode), features, members, mode)
    assert torch.equal(active_pooling(x, mode), active_pooling(on_samples(features, batch), mode=mode))


@pytest.mark.large
def test_many_small_samples(device):
    features = torch.randn(1_000_000, 2)
    x = on_samples(features.to(device), torch.arange(1_000_000) % 100_000)
    assert_close(active_pooling(x), features.double().view(10, -1, 2).mean(0))


@pytest.mark.large
def test_half_mean_of_a_million_rows(device):
    features = (100 + torch.randn(1_000_000, 2)).half()
    x = on_samples(features.to(device), torch.zeros(1_000_000, dtype=torch.long))
    assert_close(active_pooling(x), features.double().mean(0, keepdim=True))


def test_channels_and_samples_stay_apart(device):
    x = on_samples(torch.tensor([[1.0, 10], [3, 30]], device=device), torch.tensor([0, 0]))
    assert sp.nn.ActivePooling()(x).tolist() == [[2, 20]]


def test_max_is_not_floored_at_zero_and_a_tie_goes_to_the_first_row(device, dtype):
    features = torch.tensor([[-3, -0.0, -torch.inf], [-2, 0.0, -torch.inf], [-2, 0.0, -torch.inf]])
    features = features.to(device, dtype).requires_grad_()
    out = active_pooling(features, np.array([[3, 2, 1, 0]]), "max")
    out.sum().backward()
    assert out.tolist() == [[-2, 0, -torch.inf]]
    assert features.grad.tolist() == [[0, 1, 1], [1, 0, 0], [0, 0, 0]]


@modes
@pytest.mark.parametrize("nan", [torch.nan, -torch.nan])
def test_nan_stays_in_its_sample_and_channel(device, mode, nan):
    features = torch.tensor([[1, 2], [nan, 3], [4, 5], [torch.inf, 6]], device=device)
    out = active_pooling(on_samples(features, torch.tensor([0, 0, 1, 0])), mode)
    assert out.isnan().tolist() == [[True, False], [False, False]]


@modes
@pytest.mark.parametrize(("rows", "channels"), [(0, 3), (5, 0)])
def test_nothing_to_pool(device, mode, rows, channels):
    x = random_tensor(rows, channels, (8,), device)
    out = active_pooling(x, mode)
    out.sum().backward()
    assert torch.equal(out.cpu(), torch.zeros(2, channels))
    assert x.features.grad.shape == (rows, channels)


@modes
def test_strided_and_unaligned_features(device, dtype, mode):
    batch, members = shuffled_samples([200, 100])
    storage = torch.randn(1 + 300 * 8).to(device, dtype).requires_grad_()
    for features in storage[1:].view(300, 8), storage[1:].view(8, 300).T:
        assert_pools(active_pooling(on_samples(features, batch), mode), features, members, mode)


@modes
@pytest.mark.parametrize("convert", [np.asarray, lambda table: table.astype(">u2"), torch.from_numpy])
def test_table_from_numpy(device, mode, convert):
    batch, members = shuffled_samples([300, 0, 7])
    features = torch.randn(len(batch), 6).to(device).requires_grad_()
    table = convert(sp.rules.active_pooling_table(batch[:, None].expand(-1, 2).numpy()))
    assert_pools(sp.nn.ActivePooling(mode)(features, table), features, members, mode)


@modes
@pytest.mark.parametrize(
    "members", [[[4, 0], [], [2]], [[1, 1, 3], [3, 0], [5]]], ids=["some rows", "repeats"]
)
def test_table_may_skip_and_repeat_rows(device, dtype, mode, members):
    table = np.array([[len(rows), *rows] + [-7] * (3 - len(rows)) for rows in members])
    features = torch.randn(6, 5).to(device, dtype).requires_grad_()
    assert_pools(active_pooling(features, table, mode), features, members, mode)


@pytest.mark.parametrize("shape", [(0, 1), (0, 3), (2, 1)])
def test_table_without_rows(device, shape):
    features = torch.ones(4, 3, device=device, requires_grad=True)
    for mode in "mean", "max":
        out = active_pooling(features, np.zeros(shape, dtype=np.int32), mode)
        assert torch.equal(out.cpu(), torch.zeros(shape[0], 3))
        assert torch.equal(torch.autograd.grad(out.sum(), features)[0].cpu(), torch.zeros(4, 3))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([[1, 0, 0], [2, 1, 4]], r"table\[1, 2\] is 4; expected a row"),
        ([[1, -1]], r"table\[0, 1\] is -1"),
        ([[1, 2**32]], r"table\[0, 1\] is 4294967296"),
        ([[3, 0, 1]], r"table\[0, 0\] is 3; expected a count from 0 to 2"),
        ([[-5, 0], [1, 0]], r"table\[0, 0\] is -5"),
        ([[2**31 - 1, 0], [2**31 - 1, 0], [1, 0]], r"table\[0, 0\]"),
        ([[1]], r"table\[0, 0\] is 1"),
        ([1, 0], "table has shape"),
    ],
)
def test_bad_table_is_refused_and_the_next_call_works(device, table, message):
    features = torch.ones(4, 2, device=device)
    with pytest.raises(ValueError, match=message):
        active_pooling(features, np.array(table))
    assert active_pooling(features, np.array([[2, 0, 3]]), "sum").tolist() == [[2, 2]]


def test_bad_arguments():
    x, table = random_tensor(5, 2, (8,)), np.array([[1, 0]])
    for error, message, call in [
        (ValueError, "mode", lambda: sp.nn.ActivePooling("median")),
        (ValueError, "mode", lambda: active_pooling(x, "min")),
        (TypeError, "table is missing", lambda: active_pooling(x.features)),
        (TypeError, "table is float", lambda: active_pooling(x.features, table * 1.0)),
        (TypeError, "table is a list", lambda: active_pooling(x.features, [[1, 0]])),
        (TypeError, "features is torch.int64", lambda: active_pooling(x.features.long(), table)),
        (ValueError, "features has shape", lambda: active_pooling(x.features[0], table)),
        (ValueError, "pooled has shape", lambda: broadcast(torch.ones(3, 2), x)),
        (ValueError, "pooled is on meta", lambda: broadcast(torch.ones(2, 2, device="meta"), x)),
        (TypeError, "SparseTensor", lambda: broadcast(torch.ones(2, 2), x.features)),
    ]:
        with pytest.raises(error, match=message):
            call()


@modes
def test_unchecked_batch_indices_out_of_range_belong_to_no_sample(device, mode):
    batch = torch.tensor([-4, 0, 9, 1]).repeat(300)
    coords = torch.stack([batch, torch.arange(1200)], dim=1).to(device)
    features = torch.randn(1200, 4).to(device).requires_grad_()
    out = active_pooling(sp.SparseTensor(features, coords, batch_size=2, check=False), mode)
    assert_pools(out, features, [torch.arange(1, 1200, 4), torch.arange(3, 1200, 4)], mode)


def test_table_built_in_inference_mode_serves_training(device):
    x = random_tensor(9, 2, (8,), device)
    with torch.inference_mode():
        active_pooling(x)
    active_pooling(x, "sum").sum().backward()
    assert (x.features.grad == 1).all()


@pytest.mark.parametrize("channels", [3, 16])
def test_broadcast_gives_each_site_its_samples_row(device, dtype, channels):
    x = random_tensor(300, 2, (20, 20), device, batch_size=3)
    pooled = torch.randn(3, channels).to(device, dtype).requires_grad_()
    out, batch = broadcast(pooled, x), x.coords[:, 0].long()
    grad = torch.randn_like(out.features)
    out.features.backward(grad)
    assert out.coords is x.coords
    assert torch.equal(out.features, pooled[batch])
    assert_close(
        pooled.grad, torch.zeros(3, channels).double().index_add(0, batch.cpu(), grad.cpu().double())
    )


@modes
def test_gradcheck(mode):
    x = random_tensor(11, 3, (9,), dtype=torch.float64, batch_size=3)

    def squeeze_and_excite(features):
        gates = active_pooling(x.with_features(features), mode).sigmoid()
        return features * broadcast(gates, x).features

    def by_table(features):
        return active_pooling(features, np.array([[3, 1, 1, 4], [0, 0, 0, 0], [2, 4, 7, 0]]), mode)

    for function in squeeze_and_excite, by_table:
        assert torch.autograd.gradcheck(function, x.features)
        assert torch.autograd.gradgradcheck(function, x.features)


def test_table_holds_counts_then_rows_then_zeros():
    table = sp.rules.active_pooling_table(np.array([[2, 5], [0, 1], [2, 0], [2, 9]]), 4)
    assert isinstance(table, np.ndarray) and table.dtype == np.int32
    assert table.tolist() == [[1, 1, 0, 0], [0, 0, 0, 0], [3, 0, 2, 3], [0, 0, 0, 0]]


@pytest.mark.parametrize(("rows", "batch_size"), [(0, None), (0, 3), (1, None), (5000, None), (5000, 9)])
def test_tables_of_arrays_and_tensors_are_equal(device, rows, batch_size):
    coords = torch.randint(7, (rows, 4))
    table = sp.rules.active_pooling_table(coords.to(device), batch_size)
    assert (table.device.type, table.dtype) == (device.type, torch.int32)
    assert table.tolist() == sp.rules.active_pooling_table(coords.numpy(), batch_size).tolist()
    assert len(table) == (batch_size or (int(coords[:, 0].max()) + 1 if rows else 1))


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
@pytest.mark.parametrize(
    ("coords", "batch_size", "error", "message"),
    [
        ([[-1, 0]], None, ValueError, "batch indices from -1"),
        ([[2, 0]], 2, ValueError, "expected 0 to 1"),
        ([[2**32, 0]], None, ValueError, "batch indices"),
        ([[2**31 - 2, 0]], None, ValueError, "the limit"),
        ([[0, 0]] * 3000, 10**6, ValueError, "the limit"),
        ([[0, 0]], 0, ValueError, "batch_size"),
        ([[0.5, 0]], None, TypeError, "integers"),
        ([0, 0], None, ValueError, "coords"),
    ],
)
def test_bad_coords_for_a_table(convert, coords, batch_size, error, message):
    with pytest.raises(error, match=message):
        sp.rules.active_pooling_table(convert(coords), batch_size)

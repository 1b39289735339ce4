import pytest
import torch
import torch.nn.functional as F
from sites import random_tensor
from tolerance import assert_close

import sparsepool as sp
from sparsepool.functional import local_response_norm


def reference(x, size, alpha, beta, k, dim=1):
    """Torch's operator on the channels in reverse, which puts an even window's extra channel above."""
    lines = x.movedim(dim, -1)
    flipped = F.local_response_norm(lines.reshape(-1, lines.shape[-1], 1).flip(1), size, alpha, beta, k)
    return flipped.flip(1).view(lines.shape).movedim(-1, dim)


def assert_matches(x, size, dim=1):
    options = size, 0.9, 0.75, 1.5, dim
    exact = x.detach().cpu().double().requires_grad_()
    out, expected = local_response_norm(x.requires_grad_(), *options), reference(exact, *options)
    grad = torch.randn(x.shape).to(x)
    assert out.dtype == x.dtype
    assert_close(out, expected)
    assert_close(
        torch.autograd.grad(out, x, grad)[0], torch.autograd.grad(expected, exact, grad.cpu().double())[0]
    )
    return out


@pytest.mark.parametrize("size", [1, 2, 5, 6, 9, 10, 301])
@pytest.mark.parametrize(
    "shape", [(129, 1), (129, 3), (1, 20), (129, 96), (5, 300), (2, 100, 5, 7), (3, 7, 12, 12)]
)
def test_matches_torch(device, dtype, shape, size):
    assert_matches(torch.randn(shape).to(device, dtype), size)


@pytest.mark.parametrize("size", [4, 11])
def test_any_layout(device, dtype, size):
    storage = torch.randn(1 + 2 * 8 * 6 * 16).to(device, dtype)
    x = storage[:-1].view(2, 8, 6, 16)
    for dim in 0, 2, -1:
        assert_matches(x.detach(), size, dim)
    for other in (
        x[:, ::2, :, 1:],
        x[:1].expand(3, -1, -1, -1),
        x.mT,
        storage[1:].view(-1, 16),
        storage[1:].view(x.shape),
    ):
        assert_matches(other.detach(), size)
    out = assert_matches(x.contiguous(memory_format=torch.channels_last), size)
    assert out.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("size", [5, 8])
@pytest.mark.parametrize("shape", [(2, 3, 128), (3, 61, 249), (2, 26, 750), (2, 9, 1003), (1, 2, 997)])
def test_large_planes_of_any_alignment(device, dtype, shape, size):
    assert_matches(torch.randn(shape).to(device, dtype), size)


def test_batch_and_channels_stay_apart(device):
    out = local_response_norm(torch.tensor([1.0, 2, 3], device=device).view(1, 3, 1, 1), 3, alpha=3, beta=1)
    assert out.flatten().tolist() == pytest.approx([1 / 6, 2 / 15, 3 / 14])


def test_even_window_has_its_extra_channel_above(device):
    out = local_response_norm(torch.tensor([[1.0, 2, 3]], device=device), 2, alpha=2, beta=1)
    assert out.flatten().tolist() == pytest.approx([1 / 6, 2 / 14, 3 / 10])


@pytest.mark.parametrize("huge", [1e15, torch.inf, torch.nan])
@pytest.mark.parametrize("size", [5, 13])
@pytest.mark.parametrize("shape", [(3, 64), (3, 64, 6), (3, 64, 131)])
def test_huge_channel_leaves_distant_channels_and_other_rows(device, shape, size, huge):
    def result_and_gradient(x):
        out = local_response_norm(x.requires_grad_(), size, alpha=1)
        return out, torch.autograd.grad(out.sum(), x)[0]

    calm = torch.randn(shape).to(device)
    spiked, distant = calm.clone(), torch.ones_like(calm, dtype=torch.bool)
    spiked[1, 1], distant[1, : 1 + size] = huge, False
    for actual, expected in zip(result_and_gradient(spiked), result_and_gradient(calm), strict=True):
        assert torch.equal(actual[distant], expected[distant])


def test_second_derivative(device):
    def curvature(norm, x):
        (slope,) = torch.autograd.grad(norm(x.requires_grad_(), 4, 1, 0.75, 1).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    x = torch.randn(5, 7)
    assert_close(curvature(local_response_norm, x.to(device, copy=True)), curvature(reference, x.double()))


def test_half_squares_do_not_overflow(device):
    assert_matches((1000 * torch.randn(9, 16)).to(device, torch.float16), 5)


def test_module_keeps_the_sites(device):
    x = random_tensor(40, 6, (8, 8), device)
    out = sp.nn.LocalResponseNorm(3, 0.5, 0.6, 2)(x)
    assert out.coords is x.coords
    assert_close(out.features, reference(x.features.cpu().double(), 3, 0.5, 0.6, 2))


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (2, 3, 0)])
def test_empty(device, shape):
    x = torch.empty(shape, device=device, requires_grad=True)
    out = local_response_norm(x, 5)
    out.sum().backward()
    assert out.shape == x.grad.shape == shape


@pytest.mark.parametrize("size", [3, 4, 20])
def test_gradcheck(size):
    x = torch.randn(2, 6, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: local_response_norm(x, size, alpha=1), x)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"x": torch.zeros(2, 3).long()}, TypeError),
        ({"x": torch.zeros(2, 3).to_sparse()}, TypeError),
        ({"size": 0}, ValueError),
        ({"size": 2.5}, TypeError),
        ({"alpha": -1}, ValueError),
        ({"beta": torch.nan}, ValueError),
        ({"k": "1"}, TypeError),
        ({"dim": 2}, ValueError),
        ({"dim": 0, "x": random_tensor(3, 3, (8,))}, ValueError),
    ],
)
def test_names_the_bad_argument(change, error):
    with pytest.raises(error, match=f"^{next(iter(change))} "):
        local_response_norm(**{"x": torch.zeros(2, 3), "size": 3} | change)

import itertools

import pytest
import torch

import sparsepool as sp
from sparsepool.functional import psa_mask

modes = pytest.mark.parametrize("mode", ["collect", "distribute"])


def reference(x, mode, mask_size):
    """Pastes each position's mask onto a padded map, and crops that."""
    (batch, _, height, width), (rows, columns) = x.shape, mask_size
    up, left = (rows - 1) // 2, (columns - 1) // 2
    maps = []
    for (h, w), mask in zip(
        itertools.product(range(height), range(width)), x.flatten(2).unbind(2), strict=True
    ):
        padded = torch.nn.functional.pad(mask.view(batch, rows, columns), (w, width, h, height))
        maps.append(padded[:, up : up + height, left : left + width].flatten(1))
    return torch.stack(maps, dim=2 if mode == "collect" else 1).view(batch, -1, height, width)


@modes
@pytest.mark.parametrize(
    ("size", "mask_size"),
    [
        ((1, 1), (1, 1)),
        ((4, 5), (3, 3)),
        ((5, 4), (2, 4)),
        ((3, 4), (9, 12)),
        ((17, 19), (33, 37)),
        ((16, 16), (5, 6)),
        ((4, 71), (3, 141)),
        ((70, 1), (8, 1)),
    ],
)
def test_moves_each_value_exactly(device, dtype, mode, size, mask_size):
    exact = torch.randn(2, mask_size[0] * mask_size[1], *size).to(dtype).requires_grad_()
    x = exact.detach().to(device).requires_grad_()
    out, expected = sp.nn.PSAMask(mode, mask_size)(x), reference(exact, mode, mask_size)
    grad = torch.randn_like(expected)
    assert out.dtype == dtype and torch.equal(out.cpu(), expected)
    assert torch.equal(
        torch.autograd.grad(out, x, grad.to(device))[0].cpu(), torch.autograd.grad(expected, exact, grad)[0]
    )


def test_by_hand(device):
    # Cells 0, 1 and 2 point left, at the position itself, and right.
    x = torch.tensor([[1.0, 2], [3, 4], [5, 6]], device=device).view(1, 3, 1, 2)
    assert psa_mask(x, "collect", (1, 3)).view(2, 2).tolist() == [[3, 2], [5, 4]]
    assert psa_mask(x, "distribute", (1, 3)).view(2, 2).tolist() == [[3, 5], [2, 4]]


@modes
def test_channels_last_and_an_expanded_gradient(device, mode):
    exact = torch.randn(2, 9, 4, 5, requires_grad=True)
    x = exact.detach().to(device, memory_format=torch.channels_last).requires_grad_()
    out, expected = psa_mask(x, mode, 3), reference(exact, mode, (3, 3))
    out.sum().backward()
    expected.sum().backward()
    assert torch.equal(out.cpu(), expected) and torch.equal(x.grad.cpu(), exact.grad)


@modes
def test_nan_that_points_off_the_map_is_dropped(device, mode):
    x = torch.full((1, 9, 1, 1), torch.nan, device=device)
    x[0, 4] = 7
    assert psa_mask(x, mode, 3).item() == 7


@modes
@pytest.mark.parametrize("shape", [(0, 9, 2, 3), (2, 9, 0, 3)])
def test_empty(device, mode, shape):
    x = torch.empty(shape, device=device, requires_grad=True)
    out = psa_mask(x, mode, 3)
    out.sum().backward()
    assert out.shape == (shape[0], shape[2] * shape[3], *shape[2:]) and x.grad.shape == shape


@modes
def test_gradcheck(mode):
    x = torch.randn(2, 12, 3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: psa_mask(x, mode, (3, 4)), x)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"x": torch.zeros(1, 8, 2, 2)}, ValueError),
        ({"x": torch.zeros(9, 9, 2)}, ValueError),
        ({"x": torch.zeros(1, 9, 2, 2).long()}, TypeError),
        ({"mode": "gather"}, ValueError),
        ({"mask_size": (3, 3, 1)}, ValueError),
        ({"mask_size": (-3, -3)}, ValueError),
        ({"mask_size": None}, TypeError),
    ],
)
def test_names_the_bad_argument(change, error):
    with pytest.raises(error, match=f"^{next(iter(change))} "):
        psa_mask(**{"x": torch.zeros(1, 9, 2, 2), "mode": "collect", "mask_size": 3} | change)

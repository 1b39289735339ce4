"""Random sites and sparse tensors for the tests."""

import math

import torch

import sparsepool as sp


def random_coords(rows, shape, batch_size=2):
    """Distinct sites of the grid, in no order."""
    grid = (batch_size, *shape)
    cells = torch.randperm(math.prod(grid))[:rows]
    assert len(cells) == rows, "the grid is too small"
    return torch.stack(torch.unravel_index(cells, grid), dim=1).int()


def random_tensor(rows, channels, shape, device="cpu", dtype=torch.float32, batch_size=2):
    features = torch.randn(rows, channels).to(device, dtype).requires_grad_()
    return sp.SparseTensor(features, random_coords(rows, shape, batch_size).to(device), shape, batch_size)


def line(values, device="cpu", sites=None, dtype=torch.float32, **grid):
    """One sample along one axis, on the sites 0, 1, 2, ... unless others are given."""
    features = torch.tensor(values, device=device, dtype=dtype).reshape(len(values), -1)
    coords = torch.tensor([[0, site] for site in sites or range(len(values))], device=device)
    return sp.SparseTensor(features, coords, **grid)

"""From points to their cells, and from their labels to a vote in each."""

import math

import torch
from torch import Tensor

from sparsepool.kernels import cells
from sparsepool.kernels.indexing import positions, refusing, stable_sort
from sparsepool.kernels.interpolation import check_finite
from sparsepool.kernels.operators import operator
from sparsepool.kernels.sites import NewSites, fake_bounds, no_box
from sparsepool.kernels.tables import INT32, Box


def _fake_cells(points: Tensor, *_: object) -> NewSites:
    coords = points.new_empty((points.shape[0], 1 + points.shape[1]), dtype=torch.int32)
    return NewSites(coords, fake_bounds(coords))


def _standard_cells(points: Tensor, batch: Tensor | None, sizes: tuple[float, ...]) -> NewSites:
    wide = points.double()
    first = torch.zeros_like(wide[:, :1]) if batch is None else batch.double()[:, None]
    columns = torch.cat([first, (wide / wide.new_tensor(sizes)).floor()], dim=1)
    coords = refusing(~(columns.abs() < float(INT32[-1])) | (first < 0), columns.int())
    return NewSites(coords, cells.bounds_of(coords, coords.new_zeros(())))


@operator(fake=_fake_cells, standard=_standard_cells)
def cells_of_points(points: Tensor, batch: Tensor | None, sizes: tuple[float, ...]) -> NewSites:
    """The site of each point, checked with one host read."""
    rows, dims = points.shape
    if not rows:
        return NewSites(points.new_empty((0, 1 + dims), dtype=torch.int32), no_box(1 + dims).bounds())
    # Each column is contiguous, for its least and greatest. Apple's GPUs have no float64.
    columns = torch.empty(
        1 + dims, rows, dtype=torch.float64, device="cpu" if points.is_mps else points.device
    )
    columns[0] = 0 if batch is None else batch
    # The divisor is a tensor, since a GPU multiplies by a number's reciprocal, and that rounds otherwise.
    columns[1:].copy_(points.T).div_(columns.new_tensor(sizes)[:, None]).floor_()
    low, high = torch.stack([columns.amin(1), columns.amax(1)]).tolist()
    if low[0] < 0 or high[0] >= INT32[-1]:
        raise ValueError(f"batch runs from {low[0]:.0f} to {high[0]:.0f}; expected 0 to {INT32[-2]}.")
    if not all(map(math.isfinite, low + high)):
        check_finite(points, columns.isfinite().all(0), "cells")
    box = Box.of([*map(int, low), *map(int, high)]).check(
        "the batch indices and the cells points / voxel_size"
    )
    return NewSites(
        columns.T.to(points.device, torch.int32, memory_format=torch.contiguous_format), box.bounds()
    )


@operator(fake=lambda labels, owners, voxels, ignore_index: labels.new_empty(voxels))
def commonest_labels(labels: Tensor, owners: Tensor, voxels: int, ignore_index: int) -> Tensor:
    """Each voxel's commonest int64 label other than `ignore_index`, which a tie gives too."""
    labels, order = stable_sort(labels)
    owners, order = stable_sort(owners.index_select(0, order))
    labels = labels.index_select(0, order)
    # A run has one label in one voxel, and its first point holds its votes.
    is_first = cells.starts_a_run(torch.stack([owners, labels], dim=1))
    runs = is_first.long().cumsum(0) - 1
    votes = torch.zeros_like(runs).scatter_add(0, runs, torch.ones_like(runs)).index_select(0, runs)
    votes = torch.where(is_first & (labels != ignore_index), votes, 0)
    blank = owners.new_zeros(voxels)
    leads = (votes > 0) & (votes == blank.scatter_reduce(0, owners, votes, "amax").index_select(0, owners))
    leader = blank.scatter_reduce(0, owners, torch.where(leads, positions(owners), 0), "amax")
    return torch.where(blank.scatter_add(0, owners, leads.long()) == 1, labels[leader], ignore_index)

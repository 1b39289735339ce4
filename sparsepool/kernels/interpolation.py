"""Multilinear interpolation: finding the corners, and three products of values, weights and gradients.

Corners are int64 `[P, 2^D]`: the row at each, or -1. Each product's gradients are the other two, and all add
in a fixed order.
"""

import torch
from torch import Tensor

from sparsepool.kernels import cells
from sparsepool.kernels.indexing import after_zeros, refusing, rows_or_zeros
from sparsepool.kernels.operators import operator
from sparsepool.kernels.tables import Sorted
from sparsepool.kernels.tracing import transforming

_FAR = 2.0**33  # Past every site, and safe to make an integer of.
_CHUNK_ELEMENTS = 2**24


def check_finite(points: Tensor, finite: Tensor, what: str) -> None:
    if not finite.all():
        row = int((~finite).nonzero()[0])
        raise ValueError(
            f"points has {points[row].tolist()} at row {row}; expected finite {what}. "
            "Keep only the rows where points.isfinite().all(1)."
        )


def _corners(points: Tensor, batch: Tensor, sites: Sorted) -> Tensor:
    # Subtracting 0.5 first would round a large coordinate.
    floor = points.floor()
    lowest = floor.clamp(-_FAR, _FAR).long() - (points - floor < 0.5).long()
    dims = points.shape[1]
    axes = [lowest.select(1, axis) + cells.along(axis, dims, range(2), points.device) for axis in range(dims)]
    return cells.rows_at(sites, [batch.long(), *axes]).T


def _room_for_corners(points: Tensor, *_: object) -> Tensor:
    return points.new_empty((points.shape[0], 2 ** points.shape[1]), dtype=torch.int64)


def _standard_corners(points: Tensor, batch: Tensor, sites: Sorted, batch_size: int) -> Tensor:
    faults = ~points.isfinite().all(1) | (batch < 0) | (batch >= batch_size)
    return refusing(faults, _corners(points, batch, sites))


@operator(fake=_room_for_corners, standard=_standard_corners)
def corner_rows(points: Tensor, batch: Tensor, sites: Sorted, batch_size: int) -> Tensor:
    """The corners around each point, the last axis running fastest."""
    check_finite(points, points.isfinite().all(1), "values")
    least, greatest = torch.stack(batch.aminmax()).tolist() if len(points) else (0, 0)
    if least < 0 or greatest >= batch_size:
        raise ValueError(f"batch runs from {least} to {greatest}; expected 0 to {batch_size - 1}.")
    if not len(sites.coords):
        return _room_for_corners(points).fill_(-1)
    return _corners(points, batch, sites).clone(memory_format=torch.contiguous_format)


def _bags(values: Tensor, weights: Tensor, sources: Tensor, targets: Tensor, count: int) -> Tensor:
    """Row t of `count` is the sum of `weights * values[sources]` where `targets`, which ascend, are t."""
    if not (len(sources) and values.shape[1]):
        return values.new_zeros((count, values.shape[1]))
    starts = torch.searchsorted(targets, torch.arange(count, device=targets.device))
    return torch.nn.functional.embedding_bag(
        sources, values.detach().contiguous(), starts, mode="sum", per_sample_weights=weights.detach()
    )


def _active(weights: Tensor, corners: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weight, the row and the point of each corner that has a row."""
    entries = (corners >= 0).flatten().nonzero()[:, 0]
    return weights.flatten()[entries], corners.flatten()[entries], entries // corners.shape[1]


def _blend_in_torch(values: Tensor, weights: Tensor, corners: Tensor) -> Tensor:
    return (rows_or_zeros(values, corners) * weights[..., None]).sum(1)


@operator(
    fake=lambda values, weights, corners: values.new_empty((corners.shape[0], values.shape[1])),
    standard=_blend_in_torch,
)
def blend(values: Tensor, weights: Tensor, corners: Tensor) -> Tensor:
    """`[P, C]`: each point's weighted sum of its corners' values."""
    if transforming():
        return _blend_in_torch(values, weights, corners)
    return _bags(values, *_active(weights, corners), len(corners))


@operator(fake=lambda grad, weights, corners, rows: grad.new_empty((rows, grad.shape[1])))
def splat(grad: Tensor, weights: Tensor, corners: Tensor, rows: int) -> Tensor:
    """`[rows, C]`: each row's weighted sum over the points that it is a corner of."""
    weights, sources, points = _active(weights, corners)
    ascending, order = sources.sort(stable=True)
    if transforming():
        shares = grad[points] * weights[:, None]
        return shares.new_zeros((rows, grad.shape[1])).index_put((sources,), shares, accumulate=True)
    return _bags(grad, weights[order], points[order], ascending, rows)


@operator(fake=lambda values, grad, corners: values.new_empty(corners.shape))
def corner_products(values: Tensor, grad: Tensor, corners: Tensor) -> Tensor:
    """`[P, 2^D]`: the dot product of each corner's values with its point's row of `grad`."""
    padded = after_zeros(values)
    chunk = _CHUNK_ELEMENTS // (corners.shape[1] * grad.shape[1] + 1) + 1
    parts = zip(corners.split(chunk), grad.split(chunk), strict=True)
    products = torch.cat([(padded[some + 1] * rows[:, None]).sum(2) for some, rows in parts])
    return products.where(corners >= 0, 0)

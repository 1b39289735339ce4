"""Reading a sparse tensor between its sites."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsepool.checks import check_device, check_floats
from sparsepool.functional.graph import differentiable_once
from sparsepool.kernels.eager import eager
from sparsepool.kernels.precision import sum_type, widened
from sparsepool.rules.arrays import as_integers, as_tensor
from sparsepool.rules.corners import corner_rows
from sparsepool.tensor import SparseTensor, check_sparse

_FAR = 2.0**33  # Past every site, and safe to make an integer of.
_CHUNK_ELEMENTS = 2**24


@eager
def interpolate(
    x: SparseTensor, points: Tensor | np.ndarray, batch: Tensor | np.ndarray | None = None
) -> Tensor:
    """The multilinear interpolation of `x` at each point, as `[P, C]`. Inactive corners count as 0.

    It carries gradients to the features and to the points.

    Args:
        points: floating-point `[P, D]`, in voxel units. A site's value lies at its coordinates + 0.5.
        batch: integer `[P]`, each point's sample. It may be left out if `x` has one sample.
    """
    check_sparse("x", x)
    features = check_floats("x", x.features)
    points = _checked_points(x, points)
    batch = _checked_batch(x, batch, len(points))

    # Subtracting 0.5 first would round a large coordinate.
    cells = points.detach().floor()
    below = points - cells < 0.5
    upper = points - cells + below - 0.5
    rows = corner_rows(x._sites.list, batch, cells.clamp(-_FAR, _FAR).long() - below.long())
    wide = widened(features)
    weights = wide.new_ones((len(points), 1))
    for share in upper.to(wide.dtype).T:
        weights = (weights[:, :, None] * torch.stack([1 - share, share], dim=1)[:, None]).flatten(1)

    entries = (rows >= 0).flatten().nonzero()[:, 0]
    weights, sources = (values.flatten().index_select(0, entries) for values in (weights, rows))
    return _Blend.apply(wide, weights, sources, entries // rows.shape[1], len(points)).to(features.dtype)


def _beside(x: SparseTensor, name: str, given: Any, tensor: Tensor) -> Tensor:
    """An array is moved to the device of `x`, and a tensor must be there."""
    if isinstance(given, Tensor):
        check_device(name, given, "x", x.features)
    return tensor.to(x.features.device)


def _checked_points(x: SparseTensor, given: Any) -> Tensor:
    points = _beside(x, "points", given, check_floats("points", as_tensor("points", given)))
    if points.ndim != 2 or points.shape[1] != x._sites.dims:
        raise ValueError(f"points is {list(points.shape)}; expected [P, {x._sites.dims}], for the axes of x.")
    if not (finite := points.isfinite().all(1)).all():
        row = int((~finite).nonzero()[0])
        raise ValueError(
            f"points has {points[row].tolist()} at row {row}; expected finite values. "
            "Keep only the rows where points.isfinite().all(1)."
        )
    return points.to(torch.promote_types(points.dtype, sum_type(x.features)))


def _checked_batch(x: SparseTensor, given: Any, points: int) -> Tensor:
    if given is None:
        if x.batch_size > 1:
            raise ValueError(f"batch is None, but x has {x.batch_size} samples; give each point's sample.")
        return x.coords.new_zeros(points)
    batch = _beside(x, "batch", given, as_integers("batch", given))
    if batch.shape != (points,):
        raise ValueError(f"batch is {list(batch.shape)}; expected [{points}], one for each point.")
    least, greatest = torch.stack(batch.aminmax()).tolist() if points else (0, 0)
    if least < 0 or greatest >= x.batch_size:
        raise ValueError(f"batch runs from {least} to {greatest}; expected 0 to {x.batch_size - 1}.")
    return batch


def _weighted_sums(values: Tensor, weights: Tensor, sources: Tensor, targets: Tensor, count: int) -> Tensor:
    """Row t of `count` is the sum of `weights * values[sources]` where `targets`, which ascend, are t."""
    if not (len(sources) and values.shape[1]):
        return values.new_zeros((count, values.shape[1]))
    starts = torch.searchsorted(targets, torch.arange(count, device=targets.device))
    return torch.nn.functional.embedding_bag(
        sources, values.contiguous(), starts, mode="sum", per_sample_weights=weights
    )


class _Blend(torch.autograd.Function):
    """`_weighted_sums`. Its gradient is another such sum, so that both add in a fixed order."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, weights: Tensor, sources: Tensor, targets: Tensor, count: int
    ) -> Tensor:
        ctx.save_for_backward(values if ctx.needs_input_grad[1] else None, weights, sources, targets)
        ctx.rows = len(values)
        return _weighted_sums(values.detach(), weights.detach(), sources, targets, count)

    @staticmethod
    @differentiable_once
    def backward(ctx: Any, grad: Tensor) -> tuple:
        values, weights, sources, targets = ctx.saved_tensors
        values_grad = weights_grad = None
        if ctx.needs_input_grad[0]:
            ascending, order = sources.sort(stable=True)
            values_grad = _weighted_sums(grad, weights[order], targets[order], ascending, ctx.rows)
        if values is not None:
            chunk = _CHUNK_ELEMENTS // (grad.shape[1] + 1) + 1
            chunks = zip(sources.split(chunk), targets.split(chunk), strict=True)
            weights_grad = torch.cat([(values[source] * grad[target]).sum(1) for source, target in chunks])
        return values_grad, weights_grad, None, None, None

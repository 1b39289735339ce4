"""Reading a sparse tensor between its sites."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsepool.checks import check_device, check_floats
from sparsepool.functional.derivatives import derivative
from sparsepool.kernels.interpolation import blend, corner_products, corner_rows, splat
from sparsepool.kernels.precision import sum_type, widened
from sparsepool.kernels.tracing import differ, fails, uses_sites
from sparsepool.rules.arrays import as_integers, as_tensor
from sparsepool.tensor import SparseTensor, check_sparse

Gradients = tuple[Tensor | None, Tensor | None]


@uses_sites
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
    batch = _checked_batch(x, batch, points.shape[0])
    corners = corner_rows(points.detach(), batch, x._sites.current().sorted(), x.batch_size)

    # Subtracting 0.5 first would round a large coordinate.
    inside = points - points.detach().floor()
    wide = widened(features)
    weights = wide.new_ones((points.shape[0], 1))
    for share in (inside + (inside < 0.5) - 0.5).to(wide.dtype).unbind(1):
        weights = (weights[:, :, None] * torch.stack([1 - share, share], dim=1)[:, None]).flatten(1)
    return blend(wide, weights, corners).to(features.dtype)


def _beside(x: SparseTensor, name: str, given: Any, tensor: Tensor) -> Tensor:
    """An array is moved to the device of `x`, and a tensor must be there."""
    if isinstance(given, Tensor):
        check_device(name, given, "x", x.features)
    return tensor.to(x.features.device)


def _checked_points(x: SparseTensor, given: Any) -> Tensor:
    points = _beside(x, "points", given, check_floats("points", as_tensor("points", given)))
    if points.ndim != 2 or points.shape[1] != x._sites.dims:
        raise ValueError(f"points is {list(points.shape)}; expected [P, {x._sites.dims}], for the axes of x.")
    return points.to(torch.promote_types(points.dtype, sum_type(x.features)))


def _checked_batch(x: SparseTensor, given: Any, points: int) -> Tensor:
    if given is None:
        if fails(x.batch_size == 1):
            raise ValueError(f"batch is None, but x has {x.batch_size} samples; give each point's sample.")
        return x._sites.coords.new_zeros(points)
    batch = _beside(x, "batch", given, as_integers("batch", given))
    if differ(batch.shape, (points,)):
        raise ValueError(f"batch is {list(batch.shape)}; expected [{points}], one for each point.")
    return batch


def _first_two(*args: Any) -> tuple:
    return args[:2]


@derivative(blend, keep=lambda _, *args: args, inputs=_first_two)
def _(grad: Tensor, needs: Sequence[bool], values: Tensor, weights: Tensor, corners: Tensor) -> Gradients:
    return (
        splat(grad, weights, corners, values.shape[0]) if needs[0] else None,
        corner_products(values, grad, corners) if needs[1] else None,
    )


@derivative(splat, keep=lambda _, *args: args[:3], inputs=_first_two)
def _(values: Tensor, needs: Sequence[bool], grad: Tensor, weights: Tensor, corners: Tensor) -> Gradients:
    return (
        blend(values, weights, corners) if needs[0] else None,
        corner_products(values, grad, corners) if needs[1] else None,
    )


@derivative(corner_products, keep=lambda _, *args: args, inputs=_first_two)
def _(weights: Tensor, needs: Sequence[bool], values: Tensor, grad: Tensor, corners: Tensor) -> Gradients:
    return (
        splat(grad, weights, corners, values.shape[0]) if needs[0] else None,
        blend(values, weights, corners) if needs[1] else None,
    )

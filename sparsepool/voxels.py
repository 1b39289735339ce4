"""From points to a SparseTensor, and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsepool.checks import (
    INT64,
    check_channels,
    check_choice,
    check_device,
    check_floats,
    check_integer,
    check_number,
)
from sparsepool.functional.active_pooling import merged
from sparsepool.kernels.sites import sort_sites
from sparsepool.kernels.tables import Sorted
from sparsepool.kernels.tracing import differ, uses_sites
from sparsepool.kernels.voxels import cells_of_points, commonest_labels
from sparsepool.rules.arrays import as_integers, as_tensor
from sparsepool.rules.geometry import MAX_DIMS
from sparsepool.rules.sites import Sites, make_sites, samples_in
from sparsepool.tensor import SparseTensor, on_sites

_REDUCTIONS = ("mean", "sum", "max", "first", "last")


@dataclass(eq=False)
class Voxels:
    """What `voxelize` returns. `tensor.features[inverse]` has a row for each point."""

    tensor: SparseTensor
    inverse: Tensor  # int64 [points]: the row of each point's voxel
    labels: Tensor | None  # int64 [voxels], if the points had labels

    def pin_memory(self) -> "Voxels":
        """A copy in page-locked memory, as DataLoader makes with `pin_memory=True`."""
        labels = None if self.labels is None else self.labels.pin_memory()
        return Voxels(self.tensor.pin_memory(), self.inverse.pin_memory(), labels)


@uses_sites
def voxelize(
    points: Tensor | np.ndarray,
    features: Tensor | np.ndarray,
    voxel_size: float | Sequence[float],
    batch: Tensor | np.ndarray | None = None,
    labels: Tensor | np.ndarray | None = None,
    reduce: str = "mean",
    ignore_index: int = -1,
) -> Voxels:
    """Merge the points of each cell `floor(points / voxel_size)`.

    The sites are sorted, on a grid without edges. Tensors must share a device, and arrays are moved to it.

    Args:
        points: `[N, D]`, with D from 1 to 4. They are divided in float64, and not shifted.
        features: floating-point `[N, C]`.
        voxel_size: one number, or one for each axis.
        batch: integer `[N]`, each point's sample. Without it there is one sample.
        labels: integer `[N]`. A voxel gets the commonest of its points' labels other than `ignore_index`.
            A tie, or none, gives `ignore_index`.
        reduce: "mean", "sum", "max", "first" or "last". Each carries gradients.
    """
    check_choice("reduce", reduce, _REDUCTIONS)
    ignore_index = check_integer("ignore_index", ignore_index, INT64[0], INT64[-1])
    device = _shared_device(points=points, features=features, batch=batch, labels=labels)
    points = as_tensor("points", points)
    if points.ndim != 2 or not 1 <= points.shape[1] <= MAX_DIMS:
        raise ValueError(f"points has shape {list(points.shape)}; expected [N, D], D from 1 to {MAX_DIMS}.")
    count = points.shape[0]
    features = _checked_features(as_tensor("features", features), count).to(device)
    if batch is not None:
        batch = _per_point("batch", batch, count).to(device)
    if labels is not None:
        labels = _per_point("labels", labels, count).to(device)

    sizes = _voxel_sizes(voxel_size, points.shape[1])
    # Apple's GPUs have no float64.
    points = points.detach() if device.type == "mps" else points.detach().to(device)
    coords, bounds = cells_of_points(points, batch, sizes)
    coords = coords.to(device)
    ascending, order, _ = sort_sites(coords, (), 0, check=False)
    samples, survey = 1 if batch is None else samples_in(bounds), (Sorted(ascending, order), bounds)
    sites, groups = Sites(coords, None, samples, may_repeat=True, survey=survey).distinct()
    inverse = groups.owners.long()
    votes = (
        None
        if labels is None
        else commonest_labels(labels.long(), inverse, sites.coords.shape[0], ignore_index)
    )
    return Voxels(on_sites(merged(features, groups, reduce), sites), inverse, votes)


@uses_sites
def coalesce(
    features: Tensor,
    coords: Tensor,
    reduce: str = "mean",
    spatial_shape: Sequence[int] | None = None,
    batch_size: int | None = None,
) -> SparseTensor:
    """A SparseTensor from `coords` that may repeat a site. Its sites are sorted.

    `reduce` merges the rows of a site: "mean", "sum", "max", "first" or "last".
    """
    check_choice("reduce", reduce, _REDUCTIONS)
    repeating = make_sites(coords, spatial_shape, batch_size, allow_repeats=True)
    check_device("features", _checked_features(features, coords.shape[0]), "coords", coords)
    sites, groups = repeating.distinct()
    return on_sites(merged(features, groups, reduce), sites)


def _shared_device(**arguments: Any) -> torch.device:
    tensors = [(name, value) for name, value in arguments.items() if isinstance(value, Tensor)]
    for name, tensor in tensors[1:]:
        check_device(name, tensor, *tensors[0])
    return tensors[0][1].device if tensors else torch.device("cpu")


def _checked_features(features: Tensor, rows: int) -> Tensor:
    if check_floats("features", features).ndim != 2 or differ(features.shape[:1], (rows,)):
        raise ValueError(f"features has shape {list(features.shape)}; expected [{rows}, C].")
    check_channels("features", features.shape[1])
    return features


def _per_point(name: str, values: Any, points: int) -> Tensor:
    integers = as_integers(name, values)
    if differ(integers.shape, (points,)):
        raise ValueError(f"{name} has shape {list(integers.shape)}; expected [{points}], one for each point.")
    return integers


def _voxel_sizes(voxel_size: Any, dims: int) -> tuple[float, ...]:
    given = voxel_size.tolist() if isinstance(voxel_size, Tensor | np.ndarray) else voxel_size
    sizes = [
        check_number("voxel_size", size)
        for size in (given if isinstance(given, Sequence) else [given] * dims)
    ]
    if len(sizes) != dims or min(sizes) <= 0:
        raise ValueError(
            f"voxel_size is {given}; expected a positive number, or one for each of the {dims} axes."
        )
    return tuple(sizes)

"""From points to a SparseTensor, and back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsepool.checks import (
    INT32,
    INT64,
    check_channels,
    check_choice,
    check_device,
    check_floats,
    check_integer,
    check_number,
)
from sparsepool.functional.active_pooling import pool_groups
from sparsepool.kernels.active_pooling import Groups
from sparsepool.kernels.eager import eager
from sparsepool.kernels.tables import Box
from sparsepool.rules.arrays import as_integers, as_tensor
from sparsepool.rules.geometry import MAX_DIMS, check_box
from sparsepool.rules.pooling import distinct_sites
from sparsepool.rules.site_list import SiteList
from sparsepool.rules.sites import Sites, make_sites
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


@eager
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
    if points.ndim != 2 or not 1 <= points.shape[1] <= MAX_DIMS or len(points) not in INT32:
        raise ValueError(
            f"points has shape {list(points.shape)}; expected [N, D], N under 2^31, D from 1 to {MAX_DIMS}."
        )
    features = _checked_features(as_tensor("features", features), len(points)).to(device)
    if batch is not None:
        batch = _per_point("batch", batch, len(points)).to(device)
    if labels is not None:
        labels = _per_point("labels", labels, len(points)).to(device)

    sites, groups = distinct_sites(_cells(points, _voxel_sizes(voxel_size, points.shape[1]), batch, device))
    inverse = groups.owners.long()
    votes = None if labels is None else _commonest(labels.long(), inverse, sites.list.rows, ignore_index)
    return Voxels(on_sites(_merged(features, groups, reduce), sites), inverse, votes)


@eager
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
    check_device("features", _checked_features(features, len(coords)), "coords", coords)
    sites, groups = distinct_sites(repeating)
    return on_sites(_merged(features, groups, reduce), sites)


def _shared_device(**arguments: Any) -> torch.device:
    tensors = [(name, value) for name, value in arguments.items() if isinstance(value, Tensor)]
    for name, tensor in tensors[1:]:
        check_device(name, tensor, *tensors[0])
    return tensors[0][1].device if tensors else torch.device("cpu")


def _checked_features(features: Tensor, rows: int) -> Tensor:
    if check_floats("features", features).ndim != 2 or len(features) != rows:
        raise ValueError(f"features has shape {list(features.shape)}; expected [{rows}, C].")
    check_channels("features", features.shape[1])
    return features


def _per_point(name: str, values: Any, points: int) -> Tensor:
    integers = as_integers(name, values)
    if integers.shape != (points,):
        raise ValueError(f"{name} has shape {list(integers.shape)}; expected [{points}], one for each point.")
    return integers


def _voxel_sizes(voxel_size: Any, dims: int) -> list[float]:
    given = voxel_size.tolist() if isinstance(voxel_size, Tensor | np.ndarray) else voxel_size
    sizes = [
        check_number("voxel_size", size)
        for size in (given if isinstance(given, Sequence) else [given] * dims)
    ]
    if len(sizes) != dims or min(sizes) <= 0:
        raise ValueError(
            f"voxel_size is {given}; expected a positive number, or one for each of the {dims} axes."
        )
    return sizes


def _cells(points: Tensor, sizes: list[float], batch: Tensor | None, device: torch.device) -> Sites:
    """The site of each point, checked with one host read."""
    rows, dims = points.shape
    # Each column is contiguous, for its least and greatest. Apple's GPUs have no float64.
    columns = torch.empty(
        1 + dims, rows, dtype=torch.float64, device="cpu" if device.type == "mps" else device
    )
    columns[0] = 0 if batch is None else batch
    # The divisor is a tensor, since a GPU multiplies by a number's reciprocal, and that rounds otherwise.
    columns[1:].copy_(points.detach().T).div_(columns.new_tensor(sizes)[:, None]).floor_()
    box = _checked_box(columns, points) if rows else None
    coords = columns.T.to(device, torch.int32, memory_format=torch.contiguous_format)
    return Sites(SiteList(coords, box=box), None, box.high[0] + 1 if box else 1)


def _checked_box(columns: Tensor, points: Tensor) -> Box:
    low, high = torch.stack([columns.amin(1), columns.amax(1)]).tolist()
    if low[0] < 0 or high[0] >= INT32[-1]:
        raise ValueError(f"batch runs from {low[0]:.0f} to {high[0]:.0f}; expected 0 to {INT32[-2]}.")
    if not all(map(math.isfinite, low + high)):
        row = int((~columns.isfinite()).any(0).nonzero()[0])
        raise ValueError(
            f"points has {points[row].tolist()} at row {row}; expected finite cells. "
            "Keep only the rows where points.isfinite().all(1)."
        )
    box = Box.between(map(int, low), map(int, high))
    check_box("the batch indices and the cells points / voxel_size", box)
    return box


def _merged(features: Tensor, groups: Groups, reduce: str) -> Tensor:
    if reduce in ("first", "last"):
        entries = groups.starts[:-1] if reduce == "first" else groups.starts[1:] - 1
        return features.index_select(0, groups.order[entries])
    return pool_groups(features, groups, reduce)


def _commonest(labels: Tensor, inverse: Tensor, voxels: int, ignore_index: int) -> Tensor:
    classes, ranks = labels.unique(return_inverse=True)
    pairs, votes = (inverse * len(classes) + ranks).unique(return_counts=True)
    voxel, label = pairs // len(classes), classes[pairs % len(classes)]
    votes = votes * (label != ignore_index)
    blank = inverse.new_zeros(voxels)
    leads = votes == blank.scatter_reduce(0, voxel, votes, "amax")[voxel]
    leaders = blank.index_add(0, voxel, leads.long())
    return blank.index_add(0, voxel, label * leads).where(leaders == 1, ignore_index)

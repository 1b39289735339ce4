"""`MinkowskiEngine.utils`: quantising and batching points, and initialising kernels."""

import itertools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparsepool.checks import check_choice
from sparsepool.compat._points import points_on
from sparsepool.compat.minkowski.keys import cells_of
from sparsepool.rules.arrays import as_tensor
from sparsepool.rules.sites import make_sites


def _maps(cells: Tensor) -> tuple[Tensor, Tensor]:
    """The first of each distinct row, in order, and each row's place among those."""
    # A fifth column can only be a batch index. With fewer, the first may be negative.
    sites = cells if cells.shape[1] == 5 else nn.functional.pad(cells, (1, 0))
    points = points_on(make_sites(sites, allow_repeats=True))
    return points.firsts(), points.rows()


def _floored(coordinates: Any) -> Tensor:
    points = as_tensor("coordinates", coordinates)
    if points.ndim != 2:
        raise ValueError(f"coordinates are {list(points.shape)}; expected [N, D].")
    cells = cells_of(nn.functional.pad(points, (1, 0)), (1,) * points.shape[1])[:, 1:].flip(1)
    if cells.dtype != torch.int32 and not bool((cells == cells.int()).all()):
        raise ValueError("coordinates must fit int32; move them nearer to the origin.")
    return cells.int()


def sparse_quantize(
    coordinates: Any,
    features: Any = None,
    labels: Any = None,
    ignore_label: int = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    return_maps_only: bool = False,
    quantization_size: Any = None,
    device: Any = "cpu",
) -> Any:
    """Keep the first point of each cell. A cell whose labels disagree gets `ignore_label`.

    It returns the cells, then whichever apply of the features, the labels, the kept points and each point's
    cell. The cells and the maps are torch tensors, unless NumPy coordinates come with labels.
    """
    for name, values in ("features", features), ("labels", labels):
        if values is not None and len(values) != len(coordinates):
            raise ValueError(f"{name} has {len(values)} rows; expected {len(coordinates)}, one a point.")
    is_numpy = isinstance(coordinates, np.ndarray)
    if quantization_size is not None:
        if not np.isscalar(quantization_size):
            sizes = [float(size) for size in quantization_size]
            quantization_size = (
                np.array(sizes) if is_numpy else torch.tensor(sizes, device=coordinates.device)
            )
        if np.any(np.asarray(torch.as_tensor(quantization_size).cpu()) != 1):
            coordinates = coordinates / quantization_size
    cells = _floored(coordinates).to(device)
    index, inverse = _maps(cells)
    if return_maps_only and labels is None:
        return (index, inverse) if return_inverse else index

    def given_back(result: Tensor) -> Any:
        return result.cpu().numpy() if is_numpy and labels is not None else result

    results = [given_back(cells[index])]
    if features is not None:
        results.append(
            features[index.to(features.device) if isinstance(features, Tensor) else index.cpu().numpy()]
        )
    if labels is not None:
        given = as_tensor("labels", labels).to(device)
        if given.ndim != 1:
            raise ValueError(f"labels are {list(given.shape)}; expected [{len(cells)}].")
        kept = given[index].to(torch.promote_types(given.dtype, torch.int32))
        results.append(given_back(kept.index_fill(0, inverse[given != kept[inverse]], ignore_label)))
    results += [given_back(index)] * return_index + [given_back(inverse)] * return_inverse
    return results[0] if len(results) == 1 else tuple(results)


def unique_coordinate_map(coordinates: Tensor, tensor_stride: Any = 1) -> tuple[Tensor, Tensor]:
    return _maps(_floored(coordinates))


def fnv_hash_vec(arr: np.ndarray) -> np.ndarray:
    """The 64-bit FNV-1 hash of each row, taking a column at a time."""
    hashes = np.full(len(arr), 0xCBF29CE484222325, np.uint64)
    for column in arr.astype(np.uint64).T:
        hashes = hashes * np.uint64(0x100000001B3) ^ column
    return hashes


def ravel_hash_vec(arr: np.ndarray) -> np.ndarray:
    """Each row's place in the least box that holds them all."""
    cells = (arr - arr.min(0)).astype(np.int64)
    return np.asarray(np.ravel_multi_index(tuple(cells.T), cells.max(0) + 1), np.uint64)


def batched_coordinates(
    coords: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None
) -> Tensor:
    """The samples' coordinates as one `[N, 1 + D]`, by default on the CPU. An integer type floors them."""
    parts = [as_tensor("coords", part) if dtype.is_floating_point else _floored(part) for part in coords]
    if len({part.shape[1:] for part in parts}) != 1 or parts[0].ndim != 2:
        raise ValueError(
            f"coords has the shapes {[list(part.shape) for part in parts]}; expected [N, D] each."
        )
    parts = [part.to(device or "cpu", dtype) for part in parts]
    return torch.cat([nn.functional.pad(part, (1, 0), value=index) for index, part in enumerate(parts)])


def sparse_collate(
    coords: Sequence[Any],
    feats: Sequence[Any],
    labels: Sequence[Any] | None = None,
    dtype: torch.dtype = torch.int32,
    device: Any = None,
) -> tuple:
    """Batched coordinates, joined features and, if given, labels. Labels that are no arrays stay a list."""
    if (points := [len(part) for part in coords]) != (rows := [len(part) for part in feats]):
        raise ValueError(f"the samples have {points} coordinates, but {rows} rows of features.")
    if device is None and len(coords) and isinstance(coords[0], Tensor):
        device = coords[0].device
    batch = (
        batched_coordinates(coords, dtype, device),
        torch.cat([as_tensor("feats", part) for part in feats]),
    )
    if labels is None:
        return batch
    if not isinstance(labels[0], Tensor | np.ndarray):
        return *batch, list(labels)
    return *batch, torch.cat([as_tensor("labels", part) for part in labels])


def batch_sparse_collate(data: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None) -> tuple:
    """`sparse_collate` as a DataLoader's `collate_fn`."""
    coords, feats, *labels = zip(*data, strict=True)
    if len(labels) > 1:
        raise ValueError(f"a sample has {len(data[0])} parts; expected coordinates, features and labels.")
    return sparse_collate(coords, feats, labels[0] if labels else None, dtype, device)


class SparseCollation:
    """`batch_sparse_collate` for as many of the first samples as fit a positive `limit_numpoints`."""

    def __init__(
        self, limit_numpoints: int = -1, dtype: torch.dtype = torch.int32, device: Any = None
    ) -> None:
        self.limit_numpoints, self.dtype, self.device = limit_numpoints, dtype, device

    def __call__(self, list_data: Sequence[Any]) -> tuple:
        limit, totals = self.limit_numpoints, itertools.accumulate(len(sample[0]) for sample in list_data)
        count = sum(limit <= 0 or total <= limit for total in totals)
        if count < len(list_data):
            logging.getLogger(__name__).warning(
                "%d of %d samples fit in %d points.", count, len(list_data), limit
            )
        return batch_sparse_collate(list_data[:count], self.dtype, self.device)


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: Any = "leaky_relu"
) -> Tensor:
    """For a kernel `[offsets, in, out]`. As in MinkowskiEngine, a matrix is read as torch's `[out, in]`."""
    if tensor.ndim not in (2, 3):
        raise ValueError(f"tensor is {list(tensor.shape)}; expected a kernel of 2 or 3 axes.")
    is_in = check_choice("mode", mode.lower(), ("fan_in", "fan_out")) == "fan_in"
    fan = tensor.shape[is_in] if tensor.ndim == 2 else tensor.shape[0] * tensor.shape[1 if is_in else 2]
    return nn.init.normal_(tensor, 0, nn.init.calculate_gain(nonlinearity, a) / fan**0.5)

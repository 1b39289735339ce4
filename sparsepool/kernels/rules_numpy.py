"""The rulebook builder in vectorised NumPy: the twin of `rules`, and what the portable path uses."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from sparsepool.kernels.tables import Box, Geometry, Sorted, Table


def _array(coords: Tensor) -> np.ndarray:
    return coords.cpu().numpy().astype(np.int64)


def _like(coords: Tensor, array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array, dtype=np.int32)).to(coords.device)


def _cell_numbers(sites: np.ndarray, box: Box) -> np.ndarray:
    """Each site's place in the box's sorted order, or -1 outside it."""
    relative = sites - box.low
    strides = np.cumprod((1, *box.extent[:0:-1]))[::-1]
    return np.where(((relative >= 0) & (relative < box.extent)).all(1), relative @ strides, -1)


def _cells_met(sites: np.ndarray, geometry: Geometry, from_fine: bool, box: Box) -> Iterator[np.ndarray]:
    """For each offset, the number of the cell that each site meets, or -1."""
    stride, padding, dilation = (1, *geometry.stride), (0, *geometry.padding), (0, *geometry.dilation)
    for offset in itertools.product([0], *map(range, geometry.size)):
        shift = np.multiply(offset, dilation) - padding
        if from_fine:
            coarse, remainder = np.divmod(sites - shift, stride)
            yield np.where(remainder.any(1), -1, _cell_numbers(coarse, box))
        else:
            yield _cell_numbers(sites * stride + shift, box)


def sort_sites(coords: Tensor) -> tuple[Sorted, Tensor]:
    sites = _array(coords)
    order = np.lexsort(sites.T[::-1])
    sites = sites[order]
    repeats = (sites[1:] == sites[:-1]).all(1).sum()
    report = np.concatenate([sites.min(0), sites.max(0), [repeats]])
    return Sorted(_like(coords, sites), _like(coords, order)), torch.from_numpy(report)


def reach(coords: Tensor, geometry: Geometry, transposed: bool, box: Box, settled: bool) -> Tensor:
    met = _cells_met(_array(coords), geometry, not transposed, box)
    cells = np.unique(np.concatenate([cells[cells >= 0] for cells in met]))
    return _like(coords, np.stack(np.unravel_index(cells, box.extent), axis=1) + box.low)


def table(outputs: Sorted, inputs: Sorted, geometry: Geometry, transposed: bool) -> Table:
    slots, sites = len(outputs.coords), _array(inputs.coords)
    neighbors = np.full((geometry.offsets, slots), -1, dtype=np.int32)
    if len(sites):
        box = Box.between(sites.min(0), sites.max(0))
        active = _cell_numbers(sites, box)
        rows = np.arange(len(sites)) if inputs.order is None else _array(inputs.order)
        for offset, cells in enumerate(_cells_met(_array(outputs.coords), geometry, transposed, box)):
            place = np.searchsorted(active, cells).clip(max=len(active) - 1)
            neighbors[offset] = np.where(active[place] == cells, rows[place], -1)
    return Table(_like(outputs.coords, neighbors), outputs.order, None, slots, slots, geometry.offsets)

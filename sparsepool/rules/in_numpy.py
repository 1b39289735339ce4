"""The rulebook builder in vectorised NumPy, for users' arrays. Sites are int64, checked, and not empty."""

import itertools
from collections.abc import Iterator

import numpy as np

from sparsepool.kernels.tables import Box, Geometry


def _cell_numbers(sites: np.ndarray, box: Box) -> np.ndarray:
    """Each site's place in the box's sorted order, or -1 outside it."""
    relative = sites - box.low
    strides = np.cumprod((1, *box.extent[:0:-1]))[::-1]
    return np.where(((relative >= 0) & (relative < box.extent)).all(1), relative @ strides, -1)


def _cells_met(outputs: np.ndarray, geometry: Geometry) -> Iterator[np.ndarray]:
    stride, padding, dilation = (1, *geometry.stride), (0, *geometry.padding), (0, *geometry.dilation)
    for offset in itertools.product([0], *map(range, geometry.size)):
        yield outputs * stride + np.multiply(offset, dilation) - padding


def neighbors(outputs: np.ndarray, inputs: np.ndarray, geometry: Geometry) -> np.ndarray:
    box = Box.of([*inputs.min(0), *inputs.max(0)])
    numbers = _cell_numbers(inputs, box)
    order = np.argsort(numbers)
    active, table = numbers[order], np.empty((geometry.offsets, len(outputs)), dtype=np.int32)
    for offset, cells in enumerate(_cells_met(outputs, geometry)):
        wanted = _cell_numbers(cells, box)
        place = np.searchsorted(active, wanted).clip(max=len(active) - 1)
        table[offset] = np.where(active[place] == wanted, order[place], -1)
    return table

"""The rulebook builder in plain torch, with no host read: it numbers cells, sorts them and searches.

The time to export to ONNX grows with the square of the operators. So this code takes the forms that
become the fewest: `select` and `index_select` where `[]` would do, and broadcasting where it could reshape.
"""

import math

import torch
from torch import Tensor

from sparsepool.kernels.indexing import searchsorted, stable_sort
from sparsepool.kernels.tables import INT32, Geometry, Sorted

# For each column of the coordinates, int64: the values that N sites may take there. They broadcast to
# [k, k, ..., N], with an axis for each of the grid's.
Choices = list[Tensor]

_NOWHERE = 2**40  # A coordinate outside every box.


def bounds_of(coords: Tensor, repeats: Tensor) -> Tensor:
    return torch.cat([coords.amin(0), coords.amax(0), repeats.int()[None]])


def _box_of(coords: Tensor) -> tuple[Tensor, Tensor]:
    low = coords.amin(0).long()
    return low, coords.amax(0).long() - low + 1


def _numbers(choices: Choices, low: Tensor, extent: Tensor) -> Tensor:
    """`[k, k, ..., N]`: each combination's place in the box, or -1."""
    numbers = inside = None
    for column, choice in enumerate(choices):
        place, cells = choice - low[column], extent[column]
        fits = (place >= 0) & (place < cells)
        numbers = place if numbers is None else numbers * cells + place
        inside = fits if inside is None else inside & fits
    assert numbers is not None and inside is not None
    return torch.where(inside, numbers, -1)


def _own_numbers(coords: Tensor, low: Tensor, extent: Tensor) -> Tensor:
    places = coords - low
    numbers = places.select(1, 0)
    for column in range(1, coords.shape[1]):
        numbers = numbers * extent[column] + places.select(1, column)
    return numbers


def sort(coords: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The sorted sites, their order and their bounds. There must be rows."""
    numbers, order = stable_sort(_own_numbers(coords, *_box_of(coords)))
    repeats = (~starts_a_run(numbers.unsqueeze(1))).sum()
    return coords.index_select(0, order), order.int(), bounds_of(coords, repeats)


def starts_a_run(rows: Tensor) -> Tensor:
    """Whether each row differs from the one before."""
    places = torch.arange(rows.shape[0], device=rows.device)
    return (rows != rows.index_select(0, (places - 1).clamp(min=0))).any(1) | (places == 0)


def along(axis: int, dims: int, values: range, device: torch.device) -> Tensor:
    """Shaped so that adding a column gives that axis's Choices."""
    return torch.arange(values.start, values.stop, values.step, device=device).view(-1, *[1] * (dims - axis))


def met(coords: Tensor, geometry: Geometry, from_fine: bool) -> Choices:
    """The cells that the sites meet through the kernel: a coarse site's fine ones, or the other way."""
    coords, dims = coords.long(), coords.shape[1] - 1
    choices = [coords.select(1, 0)]
    for axis, (size, stride, padding, dilation) in enumerate(zip(*geometry, strict=True)):
        column = coords.select(1, 1 + axis)
        shifts = along(axis, dims, range(-padding, size * dilation - padding, dilation), coords.device)
        if stride == 1:
            choices.append(column - shifts if from_fine else column + shifts)
        elif from_fine:
            start = column - shifts
            choices.append(torch.where(start % stride == 0, start // stride, _NOWHERE))
        else:
            choices.append(column * stride + shifts)
    return choices


def rows_at(sites: Sorted, choices: Choices) -> Tensor:
    """int64 `[k * k * ..., N]`: the first row on each combination's cell, or -1. There must be sites."""
    box = _box_of(sites.coords)
    active, numbers = _own_numbers(sites.coords, *box), _numbers(choices, *box)
    wanted = numbers.flatten()
    places = searchsorted(active, wanted).clamp(max=active.shape[0] - 1)
    rows = places if sites.order is None else sites.order.long().index_select(0, places)
    rows = torch.where(active.index_select(0, places) == wanted, rows, -1)
    return rows.view(math.prod(numbers.shape[:-1]), numbers.shape[-1])


def reach(coords: Tensor, geometry: Geometry, transposed: bool, limits: tuple[int | None, ...]) -> Tensor:
    """The distinct cells that the sites reach, sorted. An axis with a limit is cut to `[0, limit)`."""
    choices = met(coords, geometry, not transposed)
    lows, highs = [], []
    for choice, limit in zip(choices, (None, *limits), strict=True):
        exists, axes = choice != _NOWHERE, tuple(range(choice.ndim))
        low = torch.where(exists, choice, INT32[-1]).amin(axes)
        high = torch.where(exists, choice, INT32[0]).amax(axes)
        lows.append(low if limit is None else torch.where(low < 0, 0, low))
        highs.append(high if limit is None else torch.where(high >= limit, limit - 1, high))
    low = torch.stack(lows)
    extent = torch.stack(highs) - low + 1
    numbers = _numbers(choices, low, extent).flatten()
    numbers = stable_sort(selected(numbers, numbers >= 0))[0]
    numbers = selected(numbers, starts_a_run(numbers.unsqueeze(1)))
    columns = []
    for column in range(len(limits), 0, -1):
        cells = extent[column]
        columns.append(numbers % cells)
        numbers = numbers // cells
    return (torch.stack([numbers, *columns[::-1]], dim=1) + low).int()


def selected(values: Tensor, keep: Tensor) -> Tensor:
    """`values[keep]`. A traced program takes them for two or more, as it does every list of sites."""
    return values.index_select(0, true_places(keep).squeeze(1))


def true_places(mask: Tensor) -> Tensor:
    places = mask.nonzero()
    if isinstance(places.shape[0], torch.SymInt):
        torch._check(places.shape[0] >= 2)
        torch._check(places.shape[0] <= _NOWHERE)  # The bound that torch derives may not fit ONNX's int64.
    return places

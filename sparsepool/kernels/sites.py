"""Operators that sort sites, check them and find new ones. Each that tells a count reads it from the device.

Bounds are int32 `[2 * (1 + D) + 1]`: each column's least value, each one's greatest, and the number of
repeats. Once they have been read and checked, they lie on the CPU.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from sparsepool.kernels import cells
from sparsepool.kernels.backends import kernels_on
from sparsepool.kernels.indexing import positions, refusing, unsorted
from sparsepool.kernels.operators import operator, unknown_size, with_twin
from sparsepool.kernels.padding import refuse_padded
from sparsepool.kernels.streams import note_written, overtake
from sparsepool.kernels.tables import INT32, Axes, Box, Geometry, Groups, Sorted

# Torch's batch norm asks whether it has one row, which a traced program must answer for every input.
LEAST_TRACED_ROWS = 2
# Past so many candidates a site, it is cheaper to spread the sites along one axis at a time.
_MOST_CANDIDATES = 16

Limits = tuple[int | None, ...]


class Survey(NamedTuple):
    coords: Tensor
    order: Tensor
    bounds: Tensor


class NewSites(NamedTuple):
    coords: Tensor
    bounds: Tensor


class Distinct(NamedTuple):
    coords: Tensor
    starts: Tensor
    owners: Tensor


def no_box(width: int) -> Box:
    return Box.of([0] * width + [-1] * width)


def box_of(bounds: Tensor | Box) -> Box:
    return bounds if isinstance(bounds, Box) else Box.of(bounds.tolist())


def fake_bounds(coords: Tensor, on_host: bool = True) -> Tensor:
    return coords.new_empty(2 * coords.shape[1] + 1, device="cpu" if on_host else coords.device)


def _sort_in_torch(coords: Tensor) -> Survey:
    return Survey(*cells.sort(coords))


@with_twin(_sort_in_torch)
def _sort(coords: Tensor) -> Survey:
    kernels, (rows, width) = kernels_on(coords), coords.shape
    ascending = kernels.empty((rows, width), (width, 1), torch.int32)
    order, report = (
        kernels.empty((rows,), (1,), torch.int32),
        kernels.empty((2 * width + 1,), (1,), torch.int32),
    )
    kernels.sort_sites(coords=coords, rows=rows, dims=width - 1, sorted=ascending, order=order, report=report)
    return Survey(ascending, order, report)


def _read_bounds(survey: Survey, source: Tensor) -> tuple[Tensor, Box, int]:
    """The bounds on the CPU, their box and the number of repeats, in one read."""
    if source.dtype == torch.int32:
        bounds = survey.bounds.cpu()
    else:
        # Through float, since torch cannot compare its unsigned types.
        lost = (source.float() - source.int()).abs().max() > INT32.stop
        bounds, overflowed = torch.cat([survey.bounds, lost[None].int()]).cpu().split(len(survey.bounds))
        if overflowed:
            raise ValueError(f"coords must fit int32, got values up to {source.float().abs().max():.4g}.")
    values = bounds.tolist()
    return bounds, Box.of(values).check("coords"), values[-1]


def _check_inside(box: Box, spatial_shape: Axes, batch_size: int) -> None:
    high = box.high
    if box.low[0] < 0 or high[0] >= (batch_size or INT32[-1]):
        expected = f"0 to {batch_size - 1} for batch_size {batch_size}" if batch_size else f"0 to {INT32[-2]}"
        raise ValueError(f"coords has batch indices from {box.low[0]} to {high[0]}; expected {expected}.")
    if spatial_shape and (min(box.low[1:]) < 0 or any(map(int.__ge__, high[1:], spatial_shape))):
        raise ValueError(
            f"coords run from {box.low[1:]} to {high[1:]}, outside spatial_shape {spatial_shape}. "
            "Shift the sites, or leave spatial_shape out for a grid without edges."
        )


def _repeats_error(survey: Survey, repeats: int) -> ValueError:
    coords, order, _ = survey
    second = int((~cells.starts_a_run(coords)).nonzero()[0])
    return ValueError(
        f"coords has {repeats} repeated sites, the first at rows {order[second - 1]} and {order[second]}: "
        f"{tuple(coords[second].tolist())}. "
        "Merge them with sparsepool.coalesce, or build the tensor with sparsepool.voxelize."
    )


def checked_bounds(
    survey: Survey, source: Tensor, shape: Axes, batch_size: int, allow_repeats: bool
) -> Tensor:
    """Of `source`, the coordinates as they were given."""
    if not source.shape[0]:
        return survey.bounds.cpu()
    bounds, box, repeats = _read_bounds(survey, source)
    _check_inside(box, shape, batch_size)
    if repeats and not allow_repeats:
        raise _repeats_error(survey, repeats)
    return bounds


def fake_survey(coords: Tensor, shape: Axes, batch_size: int, check: bool, allow_repeats: bool) -> Survey:
    ascending = coords.new_empty(coords.shape, dtype=torch.int32)
    return Survey(ascending, ascending.new_empty(coords.shape[0]), fake_bounds(ascending, on_host=check))


def _standard_survey(
    coords: Tensor, shape: Axes, batch_size: int, check: bool, allow_repeats: bool
) -> Survey:
    ascending, order, bounds = cells.sort(coords.int())
    if check:
        (low, high), repeats = bounds[:-1].long().view(2, -1), bounds[-1]
        cell_count = (high.double() - low.double() + 1).prod(0)
        faults = [low[0] < 0, cell_count >= 2.0**62, (coords != coords.int()).any()]
        faults += [] if allow_repeats else [repeats > 0]
        faults += [] if isinstance(batch_size, int) and not batch_size else [high[0] >= batch_size]
        faults += [(low[axis] < 0) | (high[axis] >= cells) for axis, cells in enumerate(shape, 1)]
        ascending = refusing(torch.stack(faults), ascending)
    return Survey(ascending, order, bounds)


@operator(fake=fake_survey, standard=_standard_survey)
def sort_sites(
    coords: Tensor, spatial_shape: Axes, batch_size: int, check: bool = True, allow_repeats: bool = False
) -> Survey:
    """Sorts integer coordinates stably. An empty `spatial_shape` and a `batch_size` of 0 set no limit."""
    rows, width = coords.shape
    refuse_padded((rows,), "it sorts sites of its own, as `voxelize`, `prune` and `union` make them")
    if rows >= INT32.stop:
        raise ValueError(f"coords has {rows} rows; expected under 2^31.")
    narrow = coords.to(torch.int32).contiguous()
    if not rows:
        bounds = no_box(width).bounds()
        return Survey(narrow.clone(), narrow.new_empty(0), bounds if check else bounds.to(coords.device))
    survey = _sort(narrow)
    if not check:
        return survey
    bounds = checked_bounds(survey, coords, spatial_shape, batch_size, allow_repeats)
    note_written(survey.coords, finished=True)
    return Survey(survey.coords, survey.order, bounds)


@functools.lru_cache(maxsize=1024)
def geometry_fields(geometry: Geometry, transposed: bool) -> dict:
    return {"dims": len(geometry.size), **geometry._asdict(), "transposed": transposed}


def output_box(box: Box, geometry: Geometry, transposed: bool, limits: Limits) -> Box:
    """A box around all that the sites in `box` reach."""
    (least, *firsts), (greatest, *lasts) = box.low, box.high
    lows, highs = [least], [greatest]
    axes = zip(firsts, lasts, geometry.stride, geometry.padding, geometry.spans, limits, strict=True)
    for first, last, stride, pad, span, limit in axes:
        if transposed:
            low, high = first * stride - pad, last * stride - pad + span
        else:
            low, high = -((span - pad - first) // stride), (last + pad) // stride
        lows.append(low if limit is None or low > 0 else 0)
        highs.append(high if limit is None or high < limit else limit - 1)
    return Box.of(lows + highs)


@functools.lru_cache(maxsize=1024)
def passes(geometry: Geometry, transposed: bool, shape: Axes) -> list[tuple[Geometry, Limits, int]]:
    """Geometries that reach, one after another, what `geometry` does: each with the limits of its axes, and
    the most cells that a site reaches."""
    dims = len(geometry.size)
    parts: list[tuple[Geometry, Limits]] = [(geometry, shape or (None,) * dims)]

    def along(axis: int, values: tuple, neutral: int | None) -> tuple:
        return tuple(values[i] if i == axis else neutral for i in range(dims))

    if geometry.most_reached(transposed) > _MOST_CANDIDATES:
        parts = [
            (Geometry(*map(along, [axis] * 4, geometry, (1, 1, 0, 1))), along(axis, parts[0][1], None))
            for axis in range(dims)
        ]
    return [(part, limits, part.most_reached(transposed)) for part, limits in parts]


def reach_into(
    room: Tensor,
    count: Tensor,
    coords: Tensor,
    input_count: Tensor | None,
    geometry: Geometry,
    transposed: bool,
    box: Box,
    per_site: int,
) -> None:
    """One of the `passes`, with no host read. `count` includes cells that `room` has no rows for."""
    kernels_on(coords).reach_sites(
        coords=coords,
        rows=coords.shape[0],
        input_count=input_count,
        geometry=geometry_fields(geometry, transposed),
        box=box,
        per_site=per_site,
        reached=room,
        capacity=room.shape[0],
        count=count,
    )


def check_reach(rows: int, per_site: int, box: Box) -> None:
    if rows * per_site >= INT32.stop:
        raise ValueError(
            f"these sites and this kernel give {rows * per_site} cells to sort; the limit is 2^31."
        )
    box.check("the output sites")


@with_twin(lambda coords, geometry, transposed, limits, *_: cells.reach(coords, geometry, transposed, limits))
def _reach(
    coords: Tensor, geometry: Geometry, transposed: bool, _: Limits, box: Box, per_site: int
) -> Tensor:
    rows, width = coords.shape

    def find() -> Tensor:
        kernels = kernels_on(coords)
        room = kernels.empty((min(rows * per_site, box.cells), width), (width, 1), torch.int32)
        count = kernels.empty((1,), (1,), torch.int32)
        reach_into(room, count, coords, None, geometry, transposed, box, per_site)
        return room[: int(count)]

    reached = overtake(find, coords)
    # With several candidates a site, most of the room is unused.
    reached = reached if per_site == 1 else reached.clone()
    note_written(reached, finished=per_site == 1)
    return reached


def reach(coords: Tensor, box: Box, geometry: Geometry, transposed: bool, shape: Axes) -> tuple[Tensor, Box]:
    """The cells of the output grid that the sites in `box` reach, sorted, and a box around them."""
    for part, limits, per_site in passes(geometry, transposed, shape):
        box, (rows, width) = output_box(box, part, transposed, limits), coords.shape
        if not (rows and box.cells):
            return coords.new_empty((0, width)), no_box(width)
        check_reach(rows, per_site, box)
        coords = _reach(coords, part, transposed, limits, box, per_site)
    return coords, box


def _standard_reach(
    coords: Tensor, _: Tensor, geometry: Geometry, transposed: bool, shape: Axes, after: Tensor | None
) -> NewSites:
    reached = cells.reach(coords, geometry, transposed, shape or (None,) * len(geometry.size))
    return NewSites(reached, cells.bounds_of(reached, reached.new_zeros(())))


def fake_new_sites(coords: Tensor, *_: object) -> NewSites:
    return NewSites(coords.new_empty(unknown_size(LEAST_TRACED_ROWS), coords.shape[1]), fake_bounds(coords))


@operator(fake=fake_new_sites, standard=_standard_reach)
def reach_sites(
    coords: Tensor,
    bounds: Tensor,
    geometry: Geometry,
    transposed: bool,
    spatial_shape: Axes,
    after: Tensor | None,
) -> NewSites:
    """`reach` for a traced program, in which it comes `after` that tensor."""
    coords, box = reach(coords, box_of(bounds), geometry, transposed, spatial_shape)
    return NewSites(coords, box.bounds())


def _fake_distinct(sites: Sorted) -> Distinct:
    count, (rows, width), new = unknown_size(LEAST_TRACED_ROWS), sites.coords.shape, sites.coords.new_empty
    return Distinct(new(count, width), new(count + 1), new(rows))


def _distinct(sites: Sorted) -> Distinct:
    is_first = cells.starts_a_run(sites.coords)
    owners, firsts = is_first.int().cumsum(0, dtype=torch.int32) - 1, cells.true_places(is_first)[:, 0]
    starts = torch.cat([firsts, firsts.new_full((1,), is_first.shape[0])]).int()
    owners = owners if sites.order is None else unsorted(owners, sites.order)
    return Distinct(sites.coords.index_select(0, firsts), starts, owners)


@operator(fake=_fake_distinct, standard=_distinct)
def distinct_sites(sites: Sorted) -> Distinct:
    """The distinct sites, and with the sort's order the Groups of the rows on each."""
    distinct = _distinct(sites)
    note_written(distinct.coords, finished=False)
    return distinct


@operator(
    fake=lambda sites: Groups(
        *map(sites.coords.new_empty, (unknown_size(), unknown_size(1), sites.coords.shape[0]))
    )
)
def repeated_rows(sites: Sorted) -> Groups:
    """The rows of each site that has several."""
    is_first = cells.starts_a_run(sites.coords)
    is_shared = ~(is_first & is_first.roll(-1))
    order = positions(is_first).int() if sites.order is None else sites.order
    owners = torch.where(is_shared, (is_first & is_shared).cumsum(0, dtype=torch.int32) - 1, -1)
    entries = is_shared.nonzero()[:, 0]
    starts = torch.cat([is_first[entries], is_first.new_ones(1)]).nonzero()[:, 0]
    return Groups(order[entries], starts.int(), unsorted(owners, order))


@operator(
    fake=lambda mask: mask.new_empty((unknown_size(LEAST_TRACED_ROWS), mask.ndim), dtype=torch.int64),
    standard=cells.true_places,
)
def true_places(mask: Tensor) -> Tensor:
    """`mask.nonzero()`, for rows that become sites."""
    return mask.nonzero().clone(memory_format=torch.contiguous_format)


@operator(
    fake=lambda ours, theirs, fault: ours.new_empty((), dtype=torch.int64),
    standard=lambda ours, theirs, fault: refusing(ours != theirs, ours.new_zeros(1, dtype=torch.int64))[0],
)
def check_equal_sites(ours: Tensor, theirs: Tensor, fault: str) -> Tensor:
    """0, or an error. A traced program keeps the check only if it uses the result."""
    if not torch.equal(ours, theirs):
        raise ValueError(fault.format(list(ours.shape), list(theirs.shape)))
    return ours.new_zeros((), dtype=torch.int64)

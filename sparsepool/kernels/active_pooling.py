"""Reducing groups of rows and spreading the results back: the kernels, and their twins."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsepool.kernels import cells
from sparsepool.kernels.backends import kernels_on
from sparsepool.kernels.indexing import positions, refusing, rows_or_zeros, searchsorted, stable_sort
from sparsepool.kernels.operators import operator, unknown_size, with_twin
from sparsepool.kernels.padding import refuse_padded
from sparsepool.kernels.precision import widened
from sparsepool.kernels.tables import INT32, Groups
from sparsepool.kernels.tracing import exporting_to_onnx


class Reduced(NamedTuple):
    out: Tensor
    winners: Tensor | None  # For a max: the first row that holds each value, or -1.


class TableGroups(NamedTuple):
    order: Tensor
    starts: Tensor
    owners: Tensor  # Meaningless if the table repeats a row.
    repeats: Tensor  # On the CPU: whether it does.


def _fields(groups: Groups) -> dict:
    return {**groups._asdict(), "entries": groups.order.shape[0], "count": groups.starts.shape[0] - 1}


def _owners_or_none(groups: Groups) -> Tensor:
    """Each row's group, or -1."""
    owners = groups.owners.long()
    return torch.where((owners >= 0) & (owners < groups.starts.shape[0] - 1), owners, -1)


def _sizes(groups: Groups) -> Tensor:
    count = groups.starts.shape[0] - 1
    return (groups.starts.narrow(0, 1, count) - groups.starts.narrow(0, 0, count))[:, None]


def _room(features: Tensor, groups: Groups, mode: str) -> Reduced:
    shape = groups.starts.shape[0] - 1, features.shape[1]
    return Reduced(features.new_empty(shape), groups.order.new_empty(shape) if mode == "max" else None)


def at_winners(features: Tensor, winners: Tensor) -> Tensor:
    """Each channel's value in the row that `winners` names for it, and 0 for -1."""
    return torch.cat([features.new_zeros((1, features.shape[1])), features]).gather(0, winners.long() + 1)


def _pool_twin(features: Tensor, groups: Groups, mode: str) -> Reduced:
    # Rows without a group share a spare one in front.
    owners, count = _owners_or_none(groups) + 1, groups.starts.shape[0] - 1
    shape, index = (count + 1, features.shape[1]), owners[:, None].expand(features.shape)
    if mode == "max":
        values, rows = widened(features.detach()), features.shape[0]
        is_nan = values.isnan()
        numbers = torch.where(is_nan, -torch.inf, values)
        best = values.new_full(shape, -torch.inf).scatter_reduce(0, index, numbers, "amax")
        # The first NaN comes before the first of the greatest.
        ranks = torch.where(is_nan, 0, torch.where(values == best[owners], rows, 2 * rows))
        first = index.new_full(shape, 2 * rows).scatter_reduce(
            0, index, ranks + positions(values)[:, None], "amin"
        )
        winners = torch.where(first < rows, first, torch.where(first < 2 * rows, first - rows, -1))
        winners = winners.narrow(0, 1, count)
        return Reduced(at_winners(features, winners), winners.int())
    # In float64 long sums stay accurate. index_put adds in a fixed order on every device, but not in ONNX.
    wide = features.to(torch.float32 if features.is_mps else torch.float64)
    zeros = wide.new_zeros(shape)
    sums = (
        zeros.scatter_add(0, index, wide) if exporting_to_onnx() else zeros.index_put((owners,), wide, True)
    )
    sums = sums.narrow(0, 1, count)
    means = sums / _sizes(groups).clamp(min=1) if mode == "mean" else sums
    return Reduced(means.to(features.dtype, copy=True), None)


@operator(fake=_room, twin=_pool_twin)
def pool_groups(features: Tensor, groups: Groups, mode: str) -> Reduced:
    """The "sum", "mean" or "max" of each group's rows."""
    out, winners = _room(features, groups, mode)
    kernels_on(features).active_pooling(
        features=features.contiguous(),
        dtype=features.dtype,
        channels=features.shape[1],
        groups=_fields(groups),
        mode=mode,
        out=out,
        winners=winners,
    )
    return Reduced(out, winners)


def with_sums(rows: Tensor, groups: Groups) -> Tensor:
    """`rows`, and after them each group's sum."""
    if groups.order is None or not groups.order.shape[0]:
        return rows
    return torch.cat([rows, pool_groups.run(rows, groups, "sum").out])


def _room_for_rows(pooled: Tensor, groups: Groups, *_: object) -> Tensor:
    return pooled.new_empty((groups.owners.shape[0], pooled.shape[1]))


def _spread_twin(pooled: Tensor, groups: Groups, mode: str, winners: Tensor | None) -> Tensor:
    owners = _owners_or_none(groups)
    if mode == "mean":
        pooled = (widened(pooled) / _sizes(groups).clamp(min=1)).to(pooled.dtype)
    rows = rows_or_zeros(pooled, owners)
    return (
        rows if winners is None else rows.where(rows_or_zeros(winners, owners) == positions(rows)[:, None], 0)
    )


@operator(fake=_room_for_rows, twin=_spread_twin)
def spread_groups(pooled: Tensor, groups: Groups, mode: str = "sum", winners: Tensor | None = None) -> Tensor:
    """The gradient of `pool_groups`. With "sum", each row simply gets its group's values."""
    out = _room_for_rows(pooled, groups)
    if not pooled.shape[0]:
        return out.zero_()
    kernels_on(pooled).spread_groups(
        pooled=pooled.contiguous(),
        dtype=pooled.dtype,
        channels=pooled.shape[1],
        groups=_fields(groups),
        mode=mode,
        winners=winners,
        out=out,
        rows=out.shape[0],
    )
    return out


@operator(fake=lambda owners, count: Groups(*map(owners.new_empty, (owners.shape, count + 1, owners.shape))))
def group_rows(owners: Tensor, count: int) -> Groups:
    """The rows of each of `count` groups, ascending. `owners` is int32, and may name no group."""
    ascending, order = stable_sort(owners)
    starts = searchsorted(ascending, torch.arange(count + 1, dtype=torch.int32, device=owners.device))
    return Groups(order.int(), starts.int(), owners.clone(memory_format=torch.contiguous_format))


def _entries(table: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Which of a table's row numbers count, and where it is at fault."""
    counts, slots = table[:, :1], table[:, 1:]
    used = torch.arange(slots.shape[1], device=table.device) < counts
    return used, torch.cat(
        [(counts < 0) | (counts > slots.shape[1]), used & ((slots < 0) | (slots >= rows))], 1
    )


def _read_in_torch(table: Tensor, starts: Tensor, order: Tensor, owners: Tensor, faults: Tensor) -> None:
    used, wrong = _entries(table, len(owners))
    faults[0] = wrong.any()
    if not faults[0]:
        rows = table[:, 1:][used]
        order[: len(rows)], owners[rows] = rows, used.nonzero()[:, 0].int()
        faults[1] = (owners >= 0).sum() < len(rows)


@with_twin(_read_in_torch)
def _read(table: Tensor, starts: Tensor, order: Tensor, owners: Tensor, faults: Tensor) -> None:
    kernels_on(table).read_pooling_table(
        table=table,
        samples=table.shape[0],
        max_active=table.shape[1] - 1,
        rows=len(owners),
        starts=starts,
        order=order,
        owners=owners,
        faults=faults,
    )


def _fake_table_groups(table: Tensor, rows: int) -> TableGroups:
    sizes = unknown_size(), table.shape[0] + 1, rows
    order, starts, owners = (table.new_empty(size, dtype=torch.int32) for size in sizes)
    return TableGroups(order, starts, owners, table.new_empty((), dtype=torch.int32, device="cpu"))


def _standard_table_groups(table: Tensor, rows: int) -> TableGroups:
    used, wrong = _entries(table, rows)
    order = refusing(wrong, cells.selected(table[:, 1:].flatten(), used.flatten()).int())
    starts = torch.cat([table.new_zeros(1), table[:, 0].cumsum(0)]).int()
    return TableGroups(order, starts, order.new_zeros(rows), order.new_ones(()))


@operator(fake=_fake_table_groups, standard=_standard_table_groups)
def read_pooling_table(table: Tensor, rows: int) -> TableGroups:
    """Checks a user's table `[B, 1 + max_active]` with one host read, and takes its padding out."""
    refuse_padded((rows,), "it pools by a table, which is checked with a host read")
    if table.numel() not in INT32 or rows not in INT32:
        raise ValueError(f"table has shape {list(table.shape)} for {rows} rows; expected under 2^31 of each.")
    # What does not fit int32 must stay out of range, and not wrap round into it.
    narrow = (table if table.dtype == torch.int32 else table.clamp(-1, INT32[-1]).int()).contiguous()
    samples, most = table.shape[0], table.shape[1] - 1
    report = narrow.new_zeros(samples + 3)  # The starts and then the two faults, for one host read.
    starts = report[:-2]
    starts[1:] = narrow[:, 0].cumsum(0, dtype=torch.int32)
    order, owners = narrow.new_empty(samples * most), narrow.new_full((rows,), -1)
    _read(narrow, starts, order, owners, report[-2:])
    entries, out_of_range, repeats = report[-3:].tolist()
    if out_of_range:
        sample, column = _entries(table.long(), rows)[1].nonzero()[0].tolist()
        expected = f"a row of features, which has {rows}" if column else f"a count from 0 to {most}"
        raise ValueError(f"table[{sample}, {column}] is {int(table[sample, column])}; expected {expected}.")
    return TableGroups(
        order[:entries], starts, owners, torch.tensor(repeats, dtype=torch.int32, device="cpu")
    )

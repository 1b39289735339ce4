"""Reducing groups of rows and spreading the results back: the kernels, and their portable twins."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsepool.kernels.backends import kernels_on, serves, serves_device
from sparsepool.kernels.precision import widened

MODES = {"sum": 0, "mean": 1, "max": 2}


class Groups(NamedTuple):
    """A pooling table without its padding: group g has the rows `order[starts[g] : starts[g + 1]]`."""

    order: Tensor  # int32 [entries], no row twice
    starts: Tensor  # int32 [groups + 1]
    owners: Tensor  # int32 [rows]: each row's group, or any other number if it has none

    @property
    def group_count(self) -> int:
        return self.starts.shape[0] - 1

    def fields(self) -> tuple[Tensor, Tensor, Tensor, int, int]:
        return *self, self.order.shape[0], self.group_count


def pool(features: Tensor, groups: Groups, mode: str) -> tuple[Tensor, Tensor | None]:
    """One row for each group, and for max the first row that holds each value."""
    if not serves(features):
        return _portable_pool(features, groups, mode)
    features = features.contiguous()
    count, channels = groups.group_count, features.shape[1]
    out = features.new_empty(count, channels)
    winners = groups.order.new_empty(count, channels) if mode == "max" else None
    kernels_on(features).active_pooling(
        features, features.dtype, channels, groups.fields(), MODES[mode], out, winners
    )
    return out, winners


def spread(pooled: Tensor, groups: Groups, mode: str, winners: Tensor | None) -> Tensor:
    """The gradient of `pool`. With sum, each row simply gets its group's values."""
    if not serves(pooled) or not len(pooled):
        return _portable_spread(pooled, groups, mode, winners)
    pooled = pooled.contiguous()
    rows, channels = groups.owners.shape[0], pooled.shape[1]
    out = pooled.new_empty(rows, channels)
    kernels_on(pooled).spread_groups(
        pooled, pooled.dtype, channels, groups.fields(), MODES[mode], winners, out, rows
    )
    return out


def read_table(table: Tensor, rows: int) -> tuple[Groups | None, bool]:
    """The groups of an unchecked int32 table, None if it is out of range, and whether it repeats a row.

    With repeats, `owners` is meaningless.
    """
    samples, max_active = table.shape[0], table.shape[1] - 1
    report = table.new_zeros(samples + 3)  # The starts and then the two faults, for one host read.
    starts, faults = report[:-2], report[-2:]
    torch.cumsum(table[:, 0], 0, dtype=torch.int32, out=starts[1:])
    order, owners = table.new_empty(samples * max_active), table.new_full((rows,), -1)
    if serves_device(table):
        kernels_on(table).read_pooling_table(table, samples, max_active, rows, starts, order, owners, faults)
    else:
        _portable_read_table(table, order, owners, faults)
    entries, out_of_range, repeats = report[-3:].tolist()
    return None if out_of_range else Groups(order[:entries], starts, owners), bool(repeats)


def _owners_or_spare(groups: Groups) -> Tensor:
    """Each row's group, where rows without one share a spare group at the end."""
    count = groups.group_count
    return groups.owners.long().where(groups.owners >= 0, count).clamp_max(count)


def _portable_pool(features: Tensor, groups: Groups, mode: str) -> tuple[Tensor, Tensor | None]:
    owners, sizes = _owners_or_spare(groups), groups.starts.diff()[:, None]
    shape = (sizes.shape[0] + 1, features.shape[1])
    if mode == "max":
        index = owners[:, None].expand_as(features)
        out = features.new_zeros(shape).scatter_reduce_(0, index, features, "amax", include_self=False)
        rows = torch.arange(len(features), device=features.device)[:, None]
        holders = rows.where((features == out[owners]) | features.isnan(), len(features))
        winners = index.new_full(shape, -1).scatter_reduce_(0, index, holders, "amin", include_self=False)
        return out[:-1].clone(), winners[:-1].int()
    # In float64, index_put_ adds in a fixed order on every device, and long sums stay accurate.
    wide = features.to(torch.float32 if features.is_mps else torch.float64)
    sums = wide.new_zeros(shape).index_put_((owners,), wide, accumulate=True)[:-1]
    return (sums / sizes.clamp_min(1) if mode == "mean" else sums).to(features.dtype, copy=True), None


def _portable_spread(pooled: Tensor, groups: Groups, mode: str, winners: Tensor | None) -> Tensor:
    def of_each_row(values: Tensor) -> Tensor:
        return torch.cat([values, values.new_zeros(1, values.shape[1])])[_owners_or_spare(groups)]

    if mode == "mean":
        wide = widened(pooled)
        pooled = (wide / groups.starts.diff()[:, None]).to(pooled.dtype)
    if winners is None:
        return of_each_row(pooled)
    rows = torch.arange(len(groups.owners), device=pooled.device)[:, None]
    return of_each_row(pooled).where(of_each_row(winners) == rows, 0)


def _portable_read_table(table: Tensor, order: Tensor, owners: Tensor, faults: Tensor) -> None:
    counts, slots = table[:, :1], table[:, 1:]
    used = torch.arange(slots.shape[1], device=table.device) < counts
    rows = slots[used]
    faults[0] = ((counts < 0) | (counts > slots.shape[1])).any() | ((rows < 0) | (rows >= len(owners))).any()
    if not faults[0]:
        order[: len(rows)] = rows
        owners[rows] = used.nonzero()[:, 0].int()
        faults[1] = (owners >= 0).sum() < len(rows)

"""From each sample's rows to one row, and back."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsepool.checks import INT32, check_channels, check_choice, check_device, check_floats, check_tensor
from sparsepool.kernels import active_pooling as kernels
from sparsepool.kernels.active_pooling import Groups
from sparsepool.kernels.eager import eager
from sparsepool.rules.arrays import as_integers
from sparsepool.rules.pooling import group_rows, samples
from sparsepool.tensor import SparseTensor, check_sparse, features_of


@eager
def active_pooling(
    features: Tensor | SparseTensor, table: Tensor | np.ndarray | str | None = None, mode: str = "mean"
) -> Tensor:
    """The sum, mean or max over each sample's rows, as `[B, C]`. An empty sample gives 0.

    Call it as `active_pooling(x, mode)` with a sparse tensor, or as `active_pooling(features, table, mode)`.
    The gradient of a max goes to the first row that holds it.

    Args:
        features: a sparse tensor, or `[N, C]`.
        table: integer `[B, 1 + max_active]`, as `rules.active_pooling_table` builds it: a sample's count,
            then its row numbers. A row may be in any number of samples. Checking it takes one host read.
    """
    if isinstance(table, str):
        return active_pooling(features, None, table)
    check_mode(mode)
    values = features_of("features", features)
    if table is not None:
        return _pool_by_table(check_tensor("features", values), _as_table(table, values.device), mode)
    if not isinstance(features, SparseTensor):
        raise TypeError("table is missing. For plain features, build one with rules.active_pooling_table.")
    return pool_groups(values, samples(features._sites), mode)


@eager
def broadcast(pooled: Tensor, x: SparseTensor) -> SparseTensor:
    """Give each site of `x` its sample's row of `pooled`, which is `[B, C]` for any C."""
    check_floats("pooled", pooled)
    check_sparse("x", x)
    if pooled.ndim != 2 or pooled.shape[0] != x.batch_size:
        raise ValueError(
            f"pooled has shape {list(pooled.shape)}; expected [{x.batch_size}, C], a row for each sample."
        )
    check_channels("pooled", pooled.shape[1])
    check_device("pooled", pooled, "x", x.features)
    return x.with_features(spread_groups(pooled, samples(x._sites)))


def check_mode(mode: Any) -> str:
    return check_choice("mode", mode, kernels.MODES)


def pool_groups(features: Tensor, groups: Groups, mode: str) -> Tensor:
    return _Pool.apply(features, mode, *groups)


def spread_groups(pooled: Tensor, groups: Groups) -> Tensor:
    """Each row gets its group's row of `pooled`."""
    return _Spread.apply(pooled, "sum", None, *groups)


def _as_table(table: Any, device: torch.device) -> Tensor:
    table = as_integers("table", table)
    if table.ndim != 2 or table.shape[1] == 0 or table.numel() not in INT32:
        raise ValueError(
            f"table has shape {list(table.shape)}; expected [B, 1 + max_active], under 2^31 entries in all."
        )
    return table.to(device)


def _pool_by_table(features: Tensor, table: Tensor, mode: str) -> Tensor:
    if features.ndim != 2 or len(features) not in INT32:
        raise ValueError(f"features has shape {list(features.shape)}; expected [N, C] with N under 2^31.")
    check_channels("features", features.shape[1])
    rows = features.shape[0]
    # What does not fit int32 must stay out of range, and not wrap round into it.
    narrow = table if table.dtype == torch.int32 else table.clamp(-1, INT32[-1]).int()
    groups, repeats = kernels.read_table(narrow.contiguous(), rows)
    if groups is None:
        raise ValueError(_table_fault(table.long(), rows))
    if repeats:
        # Each entry gets its own copy of its row, and the copies' gradients are added in a fixed order.
        features = spread_groups(features, group_rows(groups.order, rows))
        entries = torch.arange(len(features), dtype=torch.int32, device=features.device)
        owners = torch.searchsorted(groups.starts[1:], entries, out_int32=True, right=True)
        groups = Groups(entries, groups.starts, owners)
    return pool_groups(features, groups, mode)


def _table_fault(table: Tensor, rows: int) -> str:
    counts, slots = table[:, :1], table[:, 1:]
    most = slots.shape[1]
    used = torch.arange(most, device=table.device) < counts
    faults = torch.cat([(counts < 0) | (counts > most), used & ((slots < 0) | (slots >= rows))], 1)
    sample, column = faults.nonzero()[0].tolist()
    expected = f"a row of features, which has {rows}" if column else f"a count from 0 to {most}"
    return f"table[{sample}, {column}] is {int(table[sample, column])}; expected {expected}."


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, mode: str, *groups: Tensor) -> Tensor:
        out, winners = kernels.pool(features, Groups(*groups), mode)
        ctx.mode = mode
        ctx.save_for_backward(winners, *groups)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Spread.apply(grad, ctx.mode, *ctx.saved_tensors), None, None, None, None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pooled: Tensor, mode: str, winners: Tensor | None, *groups: Tensor) -> Tensor:
        ctx.mode = mode
        ctx.save_for_backward(winners, *groups)
        return kernels.spread(pooled, Groups(*groups), mode, winners)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        winners, *groups = ctx.saved_tensors
        if winners is None:
            pooled = _Pool.apply(grad, ctx.mode, *groups)
        else:
            # The row of zeros in front serves the empty groups, whose winner is -1.
            pooled = torch.nn.functional.pad(grad, (0, 0, 1, 0)).gather(0, winners.long() + 1)
        return pooled, None, None, None, None, None

"""From each sample's rows to one row, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsepool.checks import check_channels, check_choice, check_device, check_floats, check_tensor
from sparsepool.functional.derivatives import derivative
from sparsepool.kernels import active_pooling as ops
from sparsepool.kernels.indexing import positions, searchsorted
from sparsepool.kernels.tables import Groups
from sparsepool.kernels.tracing import differ, tracing, uses_sites
from sparsepool.rules.arrays import as_integers
from sparsepool.tensor import SparseTensor, check_sparse, features_of


@derivative(ops.pool_groups, keep=lambda result, features, groups, mode: (groups, mode, result.winners))
def _(
    grad: Tensor, needs: Sequence[bool], groups: Groups, mode: str, winners: Tensor | None
) -> tuple[Tensor]:
    return (ops.spread_groups(grad, groups, mode, winners),)


@derivative(ops.spread_groups, keep=lambda _, pooled, *others: others)
def _(
    grad: Tensor, needs: Sequence[bool], groups: Groups, mode: str, winners: Tensor | None
) -> tuple[Tensor]:
    return (ops.pool_groups(grad, groups, mode).out if winners is None else ops.at_winners(grad, winners),)


@uses_sites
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
    return ops.pool_groups(values, features._sites.current().samples(), mode).out


@uses_sites
def broadcast(pooled: Tensor, x: SparseTensor) -> SparseTensor:
    """Give each site of `x` its sample's row of `pooled`, which is `[B, C]` for any C."""
    check_floats("pooled", pooled)
    check_sparse("x", x)
    if pooled.ndim != 2 or differ(pooled.shape[:1], (x.batch_size,)):
        raise ValueError(
            f"pooled has shape {list(pooled.shape)}; expected [{x.batch_size}, C], a row for each sample."
        )
    check_channels("pooled", pooled.shape[1])
    check_device("pooled", pooled, "x", x.features)
    return x.with_features(ops.spread_groups(pooled, x._sites.current().samples()))


def merged(features: Tensor, groups: Groups, reduce: str) -> Tensor:
    """One row for each group."""
    if reduce not in ("first", "last"):
        return ops.pool_groups(features, groups, reduce).out
    order, starts, _ = groups
    count = starts.shape[0] - 1
    entries = starts.narrow(0, 0, count) if reduce == "first" else starts.narrow(0, 1, count) - 1
    return features.index_select(0, order.index_select(0, entries))


def check_mode(mode: Any) -> str:
    return check_choice("mode", mode, ("sum", "mean", "max"))


def _as_table(table: Any, device: torch.device) -> Tensor:
    table = as_integers("table", table)
    if table.ndim != 2 or table.shape[1] == 0:
        raise ValueError(f"table has shape {list(table.shape)}; expected [B, 1 + max_active].")
    return table.to(device)


def _pool_by_table(features: Tensor, table: Tensor, mode: str) -> Tensor:
    if features.ndim != 2:
        raise ValueError(f"features has shape {list(features.shape)}; expected [N, C].")
    check_channels("features", features.shape[1])
    order, starts, owners, repeats = ops.read_pooling_table(table, features.shape[0])
    if tracing() or repeats:
        # Each entry gets its own copy of its row, and the copies' gradients are added in a fixed order.
        features = ops.spread_groups(features, ops.group_rows(order, features.shape[0]))
        order = positions(order).int()
        owners = searchsorted(starts, order + 1).int() - 1
    return ops.pool_groups(features, Groups(order, starts, owners), mode).out

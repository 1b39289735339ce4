"""Which rows belong to each sample, as the padded table for users."""

import numpy as np
import torch
from torch import Tensor

from sparsepool.checks import INT32, check_size
from sparsepool.kernels.active_pooling import group_rows
from sparsepool.kernels.indexing import rows_or_zeros
from sparsepool.kernels.operators import operator, unknown_size
from sparsepool.kernels.tracing import uses_sites
from sparsepool.rules.arrays import as_integers
from sparsepool.rules.rulebook import Array
from sparsepool.rules.sites import check_coords


@uses_sites
def active_pooling_table(coords: Array, batch_size: int | None = None) -> Array:
    """int32 `[batch_size, 1 + max_active]`: each sample's count, then its row numbers ascending, then zeros.

    Only the batch column of `coords` is read. `batch_size` defaults to its greatest value plus one.
    """
    integers = as_integers("coords", coords)
    check_coords(integers)
    owners, count = integers[:, 0], 0 if batch_size is None else check_size("batch_size", batch_size, 1)
    if isinstance(coords, np.ndarray):
        return _numpy_table(owners.numpy(), _checked_count(owners, count))
    return pooling_table(owners, count)


def _checked_count(owners: Tensor, batch_size: int) -> int:
    least, greatest = torch.stack(owners.aminmax()).tolist() if len(owners) else (0, 0)
    limit = batch_size or INT32[-1]
    if least < 0 or greatest >= limit:
        raise ValueError(f"coords has batch indices from {least} to {greatest}; expected 0 to {limit - 1}.")
    _check_size(batch_size or greatest + 1, 0)
    return batch_size or greatest + 1


def _check_size(count: int, max_active: int) -> None:
    if count * (1 + max_active) >= INT32[-1]:
        raise ValueError(
            f"coords gives a table of [{count}, {1 + max_active}] or more; the limit is 2^31 - 2 entries. "
            "Pool a SparseTensor instead, which needs no padding."
        )


def _numpy_table(owners: np.ndarray, count: int) -> np.ndarray:
    sizes = np.bincount(owners, minlength=count)
    max_active = int(sizes.max())
    _check_size(count, max_active)
    table = np.zeros((count, 1 + max_active), dtype=np.int32)
    table[:, 0] = sizes
    table[:, 1:][np.arange(max_active) < sizes[:, None]] = np.argsort(owners, kind="stable")
    return table


def _table(owners: Tensor, count: int) -> Tensor:
    order, starts, _ = group_rows(owners.int(), count)
    firsts, ends = starts.narrow(0, 0, count)[:, None], starts.narrow(0, 1, count)[:, None]
    max_active = (ends - firsts).max().item()
    if isinstance(max_active, int):
        _check_size(count, max_active)
    entries = firsts + torch.arange(max_active, device=owners.device)
    return torch.cat([ends - firsts, rows_or_zeros(order, torch.where(entries < ends, entries, -1))], dim=1)


def _is_given(batch_size: int) -> bool:
    return not isinstance(batch_size, int) or batch_size > 0


@operator(
    fake=lambda owners, batch_size: owners.new_empty(
        (batch_size if _is_given(batch_size) else unknown_size(1), unknown_size(2)), dtype=torch.int32
    ),
    standard=lambda owners, count: _table(owners, count if _is_given(count) else owners.max().item() + 1),
)
def pooling_table(owners: Tensor, batch_size: int) -> Tensor:
    """A `batch_size` of 0 stands for the greatest of `owners` plus one."""
    return _table(owners, _checked_count(owners, batch_size))

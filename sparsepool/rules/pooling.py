"""Which rows belong to each sample or site: the padded table for users, and the groups that kernels read."""

import numpy as np
import torch
from torch import Tensor

from sparsepool.checks import INT32, check_integer
from sparsepool.kernels.active_pooling import Groups
from sparsepool.kernels.eager import eager
from sparsepool.rules.arrays import as_integers
from sparsepool.rules.rulebook import Array
from sparsepool.rules.site_list import SiteList, check_coords
from sparsepool.rules.sites import Sites


def group_rows(owners: Tensor, count: int) -> Groups:
    """The rows of each of `count` groups, ascending. `owners` is int32, and may name no group."""
    # These are cached, and backward cannot save what was made in inference mode.
    with torch.inference_mode(False):
        owners = owners.clone(memory_format=torch.contiguous_format)
        ascending, order = owners.sort(stable=True)
        groups = torch.arange(count + 1, dtype=torch.int32, device=owners.device)
        return Groups(order.int(), torch.searchsorted(ascending, groups, out_int32=True), owners)


def samples(sites: Sites) -> Groups:
    return sites.cache.get("samples", lambda: group_rows(sites.coords[:, 0], sites.batch_size))


def distinct_sites(repeating: Sites) -> tuple[Sites, Groups]:
    """The distinct sites, sorted, and the rows on each, ascending. Counting them is a host read."""
    coords, order = repeating.list.sorted()
    rows = len(coords)
    order = coords.new_empty(0) if order is None else order
    is_start = coords.new_ones(rows + 1, dtype=torch.bool)
    is_start[1:-1] = (coords[1:] != coords[:-1]).any(1)
    owners = torch.empty_like(order)
    owners[order] = is_start[:-1].cumsum(0, dtype=torch.int32) - 1
    starts = is_start.nonzero()[:, 0].int()
    distinct = SiteList(
        coords.index_select(0, starts[:-1]), in_order=True, box=repeating.list.box() if rows else None
    )
    return Sites(distinct, repeating.spatial_shape, repeating.batch_size), Groups(order, starts, owners)


@eager
def active_pooling_table(coords: Array, batch_size: int | None = None) -> Array:
    """int32 `[batch_size, 1 + max_active]`: each sample's count, then its row numbers ascending, then zeros.

    Only the batch column of `coords` is read. `batch_size` defaults to its greatest value plus one.
    """
    integers = as_integers("coords", coords)
    check_coords(integers)
    owners = integers[:, 0]
    least, greatest = torch.stack(owners.aminmax()).tolist() if len(owners) else (0, 0)
    limit = INT32[-1] if batch_size is None else check_integer("batch_size", batch_size, 1)
    if least < 0 or greatest >= limit:
        raise ValueError(f"coords has batch indices from {least} to {greatest}; expected 0 to {limit - 1}.")
    count = greatest + 1 if batch_size is None else limit
    _check_size(count, 0)
    if isinstance(coords, np.ndarray):
        return _numpy_table(owners.numpy(), count)
    return _device_table(owners.int(), count)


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


def _device_table(owners: Tensor, count: int) -> Tensor:
    order, starts, _ = group_rows(owners, count)
    sizes = starts.diff()
    max_active = int(sizes.max())
    _check_size(count, max_active)
    table = owners.new_zeros(count, 1 + max_active)
    table[:, 0] = sizes
    sample = owners[order]
    table[sample, torch.arange(1, 1 + len(order), device=order.device) - starts[sample]] = order
    return table

"""The active sites around points."""

import torch
from torch import Tensor

from sparsepool.rules.site_list import SiteList


def corner_rows(sites: SiteList, batch: Tensor, lowest: Tensor) -> Tensor:
    """int64 `[P, 2^D]`: the row at each corner `lowest + {0, 1}^D`, the last axis running fastest, or -1.

    `lowest` is int64 `[P, D]`, and may lie anywhere.
    """
    points, dims = lowest.shape
    if not sites.rows:
        return lowest.new_full((points, 2**dims), -1)
    coords, order = sites.sorted()
    steps = torch.arange(2, device=lowest.device)
    choices = [batch.long()[:, None], *(column[:, None] + steps for column in lowest.T)]

    # Sites and corners are numbered by their place in the sites' box. A corner outside it is -1.
    active, wanted = lowest.new_zeros(sites.rows), lowest.new_zeros((points, 1))
    for column, choice, low, extent in zip(coords.T, choices, *sites.box(), strict=True):
        active = active * extent + (column.long() - low)
        before, place = wanted[:, :, None], (choice - low)[:, None]
        inside = (before >= 0) & (place >= 0) & (place < extent)
        wanted = (before * extent + place).where(inside, -1).flatten(1)
    found = torch.searchsorted(active, wanted).clamp(max=sites.rows - 1)
    return (found if order is None else order[found].long()).where(active[found] == wanted, -1)

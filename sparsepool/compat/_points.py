"""Points that may share a site, for libraries that number sites in the order in which they first occur."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsepool.functional.active_pooling import merged
from sparsepool.kernels.active_pooling import group_rows, spread_groups
from sparsepool.kernels.indexing import positions, unsorted
from sparsepool.kernels.tables import Groups
from sparsepool.rules.sites import Sites


class Points(NamedTuple):
    sites: Sites  # Distinct, by first occurrence.
    groups: Groups | None = None  # The points on each site, by ascending site. None if no site repeats.
    ranks: Tensor | None = None  # Each site's place among the groups.

    def merge(self, features: Tensor, reduce: str) -> Tensor:
        """From a row a point to a row a site: the "first", "last", "sum", "mean" or "max"."""
        if self.groups is None or self.ranks is None:
            return features
        return merged(features, self.groups, reduce).index_select(0, self.ranks)

    def firsts(self) -> Tensor:
        """Each site's first point."""
        points = self.sites.coords if self.groups is None else self.groups.owners
        assert points is not None
        return self.merge(positions(points), "first").long()

    def rows(self) -> Tensor:
        """Each point's site."""
        if self.groups is None or self.ranks is None:
            return positions(self.sites.coords).long()
        return unsorted(positions(self.ranks), self.ranks)[self.groups.owners].long()


def points_on(given: Sites) -> Points:
    if not given.may_repeat:
        return Points(given)
    distinct, groups = given.distinct()
    ranks = merged(positions(given.coords), groups, "first").argsort()
    coords = distinct.coords.index_select(0, ranks)
    return Points(Sites(coords, given.spatial_shape, given.batch_size, check=False), groups, ranks)


def joined(parts: list[Tensor], batch_size: int) -> tuple[Sites, tuple[Tensor, ...]]:
    """The union of several lists of coordinates, and where the rows of each lie in it."""
    sites, groups = Sites(torch.cat(parts), None, batch_size, may_repeat=True).distinct()
    assert groups.owners is not None
    return sites, groups.owners.long().split([part.shape[0] for part in parts])


def rows_in(sites: Sites, coords: Tensor, batch_size: int) -> Tensor:
    """The row of `sites` at each of `coords`, or -1."""
    both, (ours, theirs) = joined([sites.coords, coords], batch_size)
    return ours.new_full((both.coords.shape[0],), -1).index_copy(0, ours, positions(ours).long())[theirs]


def gather(features: Tensor, rows: Tensor) -> Tensor:
    """`features[rows]`, with 0 for the row -1. Its gradient is summed in a fixed order."""
    return spread_groups(features, group_rows(rows.int(), features.shape[0]))

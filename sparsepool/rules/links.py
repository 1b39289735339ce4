"""Planning: the tables between two lists of sites, built before any kernel reads them and then shared."""

from typing import Any, NamedTuple

from torch import Tensor

from sparsepool.kernels.conv import Wanted
from sparsepool.kernels.search import Reading, build_table, pair_search, reading_of, search_of
from sparsepool.kernels.tables import NO_GROUPS, NO_PAIRS, NO_TABLE, Geometry, Links, Pairs, Sorted
from sparsepool.rules.cache import Cache, TraceCache
from sparsepool.rules.sites import Sites


class Plan(NamedTuple):
    """The links, and what a plain call of one group's kernels would otherwise work out for each layer."""

    links: Links
    table: Reading | None  # None if it is not kept.
    saved: tuple[Tensor | None, ...]  # `links.split()`
    settings: tuple


def plan(inputs: Sites, outputs: Sites, geometry: Geometry, transposed: bool, wanted: Wanted) -> Plan:
    """For a layer from `inputs` to `outputs`. If it is `transposed`, the inputs are the coarse sites.

    A convolution and its inverse share their tables, since each runs over the other's reverse.
    """
    coarse, fine = (inputs, outputs) if transposed else (outputs, inputs)
    cache = coarse.cache if fine.coords is coarse.coords else coarse.cache.shared_with(fine.cache)
    return cache.get(
        (geometry, transposed, wanted), _plan, cache, inputs, outputs, geometry, transposed, wanted
    )


def _plan(cache: Cache | TraceCache, *layer: Any) -> Plan:
    links = _links(cache, *layer)
    is_kept = isinstance(cache, Cache) and layer[-1].table
    return Plan(links, reading_of(links) if is_kept else None, *links.split())


def _links(
    cache: Cache | TraceCache,
    inputs: Sites,
    outputs: Sites,
    geometry: Geometry,
    transposed: bool,
    wanted: Wanted,
) -> Links:
    # The compiler guards on which tensors are one and the same, but not on which other objects are.
    submanifold = inputs.coords is outputs.coords and geometry.is_centred
    repeats = submanifold and inputs.may_repeat and geometry.offsets > 1
    if submanifold and geometry.offsets == 1:
        ends = (Sorted(inputs.coords, None),) * 2  # Each row meets itself alone, so only their count is read.
        return Links(*ends, NO_TABLE, NO_TABLE, NO_PAIRS, NO_GROUPS, geometry, transposed, True, False)
    table, reverse, pairs, sums = NO_TABLE, NO_TABLE, NO_PAIRS, NO_GROUPS
    ends = inputs.sorted(), outputs.sorted()
    links = Links(*ends, table, reverse, pairs, sums, geometry, transposed, submanifold, repeats)

    found_pairs = NO_PAIRS
    if wanted.table:
        search = search_of(links, backward=False)
        with_pairs = wanted.pairs and not search.transposed and (geometry, "pairs") not in cache
        found = cache.get(
            (geometry, search.transposed, wanted.table), build_table, search, wanted.table, with_pairs
        )
        table, found_pairs = found.table, found.pairs
    if wanted.pairs:
        pairs = cache.get((geometry, "pairs"), _pairs, links, found_pairs)
    if repeats and wanted.reverse:
        sums = inputs.repeated_rows()
    if wanted.reverse and (repeats or not submanifold):
        search = search_of(links, backward=True)
        key = geometry, search.transposed, wanted.reverse
        reverse = cache.get(key, build_table, search, wanted.reverse, False, sums).table
    return Links(*ends, table, reverse, pairs, sums, geometry, transposed, submanifold, repeats)


def _pairs(links: Links, found: Pairs) -> Pairs:
    return build_table(pair_search(links), "", True).pairs if found.starts is None else found

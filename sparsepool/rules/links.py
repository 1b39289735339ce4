"""Planning: the tables between two lists of sites, built before any kernel reads them and then shared."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from sparsepool.kernels.conv import Wanted
from sparsepool.kernels.search import Found, Reading, Search, pair_fields, reading_of
from sparsepool.kernels.tables import NO_GROUPS, NO_PAIRS, NO_TABLE, Geometry, Links, Pairs, Sorted
from sparsepool.rules.cache import Cache, TraceCache
from sparsepool.rules.sites import Sites


class Plan(NamedTuple):
    """The links, and what a plain call of one group's kernels would otherwise work out for each layer."""

    links: Links
    # Each is None if it is not planned, or in a trace.
    table: Reading | None = None
    reverse: Reading | None = None
    pairs: dict | None = None


def plan(inputs: Sites, outputs: Sites, geometry: Geometry, transposed: bool, wanted: Wanted) -> Plan:
    """For a layer from `inputs` to `outputs`. If it is `transposed`, the inputs are the coarse sites.

    A convolution and its inverse share their tables, since each runs over the other's reverse.
    """
    coarse, fine = (inputs, outputs) if transposed else (outputs, inputs)
    cache = coarse.cache if fine.coords is coarse.coords else coarse.cache.shared_with(fine.cache)
    return cache.get(
        (geometry, transposed, wanted), _plan, cache, inputs, outputs, geometry, transposed, wanted
    )


def _plan(
    cache: Cache | TraceCache,
    inputs: Sites,
    outputs: Sites,
    geometry: Geometry,
    transposed: bool,
    wanted: Wanted,
) -> Plan:
    # The compiler guards on which tensors are one and the same, but not on which other objects are.
    submanifold = inputs.coords is outputs.coords and geometry.is_centred
    table, reverse, pairs, sums, repeats = NO_TABLE, NO_TABLE, NO_PAIRS, NO_GROUPS, False
    if submanifold and geometry.offsets == 1:
        source = target = Sorted(
            inputs.coords, None
        )  # Each row meets itself alone, so only their count is read.
    else:
        source, target, repeats = inputs.sorted(), outputs.sorted(), submanifold and inputs.may_repeat
        symmetric, found_pairs = submanifold and not repeats, NO_PAIRS
        build, after = inputs.table_builder(outputs), inputs.latest
        # One search gives a table and the pairs, which are listed from the coarse sites.
        if wanted.table:
            upward = transposed and not symmetric
            search = Search(target, source, geometry, upward, submanifold, repeats)
            with_pairs = wanted.pairs and not upward and (geometry, "pairs") not in cache
            key = geometry, upward, wanted.table
            found = cache.get(key, build, search, wanted.table, with_pairs, NO_GROUPS, after)
            table, found_pairs = found.table, found.pairs if with_pairs else NO_PAIRS
        if wanted.pairs:
            search = Search(
                *((source, target) if transposed else (target, source)), geometry, False, submanifold, repeats
            )
            pairs = cache.get((geometry, "pairs"), _pairs, build, search, found_pairs, after)
        if wanted.reverse and not symmetric:
            sums = inputs.repeated_rows() if repeats else NO_GROUPS
            search = Search(source, target, geometry, not transposed, submanifold, repeats)
            key = geometry, not transposed, wanted.reverse
            reverse = cache.get(key, build, search, wanted.reverse, False, sums, after).table
    links = Links(source, target, table, reverse, pairs, sums, geometry, transposed, submanifold, repeats)
    if inputs.is_traced or not wanted.table:
        return Plan(links)
    # Tiles serve both ways of a symmetric layer, unless its gradient is too narrow for them.
    has_reverse = wanted.reverse and not repeats and (wanted.reverse == wanted.table or not submanifold)
    return Plan(
        links,
        reading_of(links),
        reading_of(links, backward=True) if has_reverse else None,
        pair_fields(links) if wanted.pairs else None,
    )


def _pairs(build: Callable[..., Found], search: Search, found: Pairs, after: Tensor | None) -> Pairs:
    return build(search, "", True, NO_GROUPS, after).pairs if found.starts is None else found

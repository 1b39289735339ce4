"""Under Inductor, the host read that checks the coordinates waits until the GPU has layers to run meanwhile.

Those layers run as they would with `check=False`. The error comes before the program has any effect.
"""

from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from sparsepool.kernels import conv, sites
from sparsepool.kernels.internals import REWRITES, add_call
from sparsepool.kernels.operators import operator
from sparsepool.kernels.rewrites.concatenation import conv_of_parts
from sparsepool.kernels.search import build_table
from sparsepool.kernels.sites import NewSites, Survey
from sparsepool.kernels.streams import note_written, overtake
from sparsepool.kernels.tables import Axes, Geometry

# With wrong coordinates, none of these fails or leaves its memory.
_TRUSTING = {op.registered for op in (build_table, conv.conv, conv.conv_norm, conv_of_parts)}


@operator(fake=lambda coords: sites.fake_survey(coords, (), 0, False, False))
def sort_for_late_check(coords: Tensor) -> Survey:
    survey = sites.sort_sites.run(coords, (), 0, False, False)
    note_written(survey.coords, finished=False)
    return survey


@operator(fake=lambda survey, *_: sites.fake_new_sites(survey.coords))
def check_and_reach(
    survey: Survey,
    source: Tensor,
    spatial_shape: Axes,
    batch_size: int,
    allow_repeats: bool,
    geometry: Geometry,
    transposed: bool,
    output_shape: Axes,
    after: Tensor,
) -> NewSites:
    """The rest of `sort_sites`, and then `reach_sites`."""
    bounds = overtake(
        lambda: sites.checked_bounds(survey, source, spatial_shape, batch_size, allow_repeats), survey.coords
    )
    return sites.reach_sites.run(survey.coords, bounds, geometry, transposed, output_shape, after)


def check_at_first_reach(sort: Node) -> None:
    """If nothing before that needs the check. A program that writes to a buffer must not have done so."""
    graph, (source, shape, batch_size, check, allow_repeats) = sort.graph, sort.args
    parts: dict[Any, Node] = {part.args[1]: part for part in sort.users if part.target is getitem}
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    if not check or writes or not len(parts) == len(sort.users) == 3 or len(parts[2].users) != 1:
        return
    (reach,) = parts[2].users
    if (
        reach.target is not sites.reach_sites.registered
        or reach.args[0] is not parts[0]
        or not reach.args[-1]
    ):
        return
    if any(reader.target not in _TRUSTING for place in (0, 1) for reader in {*parts[place].users} - {reach}):
        return
    unchecked = sites.fake_survey(source.meta["val"], (), 0, False, False)  # type: ignore[union-attr]
    early = add_call(sort, sort_for_late_check.registered, [source], tuple(unchecked))
    operands = parts[0], parts[1], parts[2], source, shape, batch_size, allow_repeats, *reach.args[2:]
    parts[2].meta = {**parts[2].meta, "val": unchecked.bounds}
    late = add_call(reach, check_and_reach.registered, operands, reach.meta["val"])
    for old, new in (sort, early), (reach, late):
        old.replace_all_uses_with(new)
        graph.erase_node(old)


REWRITES[sites.sort_sites.registered] = check_at_first_reach

"""Under Inductor, the tables of a network's way up are built on its way down.

There the host stops to count each level's sites, and the GPU would run out of work meanwhile.
"""

from torch.fx import Node

from sparsepool.kernels.internals import REWRITES, note_inputs
from sparsepool.kernels.search import build_table
from sparsepool.kernels.sites import reach_sites


def build_before_reach(table: Node) -> None:
    """Move a search to just before the first count of sites that it need not wait for.

    Both operators end in the argument `after`, which keeps them in that order.
    """
    needed = max(each for each in table.args[:-1] if isinstance(each, Node))
    reaches = table.graph.find_nodes(op="call_function", target=reach_sites.registered)
    reach = next((each for each in reaches if needed < each < table and each.args[-1] is not None), None)
    if reach is None or not table.users or "recompute" in table.meta or "recompute" in reach.meta:
        return
    for node in table, *table.users:
        reach.prepend(node)
    table.update_arg(len(table.args) - 1, reach.args[-1])
    reach.update_arg(len(reach.args) - 1, next(iter(table.users)))
    for node in table, reach:
        note_inputs(node)


REWRITES[build_table.registered] = build_before_reach

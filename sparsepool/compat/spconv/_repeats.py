"""Sites that more than one row lies on, as in a batch of mixed scans.

Layers that make new sites merge such rows first. A submanifold layer keeps them all: it takes the row itself
at the centre, and a site's first row as a neighbour.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sparsepool.functional.graph import graph_is_retained
from sparsepool.kernels import active_pooling
from sparsepool.kernels import conv as kernels
from sparsepool.kernels.active_pooling import Groups
from sparsepool.kernels.precision import sum_type
from sparsepool.kernels.tables import Geometry, Pairs, Sorted, Table
from sparsepool.rules.links import Links
from sparsepool.rules.pooling import distinct_sites, group_rows
from sparsepool.rules.sites import Sites


def distinct(sites: Sites) -> tuple[Sites, Groups]:
    """The distinct sites, sorted, and the rows on each."""
    return sites.cache.get("distinct", _find_distinct, sites)[:2]


def _find_distinct(sites: Sites) -> tuple[Sites, Groups, Tensor]:
    with torch.inference_mode(False):  # Backward cannot save what was made in inference mode.
        merged, (order, starts, owners) = distinct_sites(sites)
        return merged, Groups(order.clone(), starts, owners), merged.coords


class RepeatLinks(Links):
    """A submanifold layer's links. The search finds a site's first row, so only the centre needs mending.

    The links are not symmetric. A first row gets the gradients of all rows on each neighbouring site, and a
    later row only its own. So the transposed table reads a gradient that `with_sums` has extended.
    """

    __slots__ = ("_groups", "_repeats")

    def __init__(self, sites: Sites, repeats: int, geometry: Geometry) -> None:
        super().__init__(sites.list, sites.list, geometry)
        self.symmetric = False
        self._groups, self._repeats = distinct(sites)[1], repeats

    def _sums(self) -> Groups:
        return self._cache.get("sums", self._group_repeated_rows)

    def _group_repeated_rows(self) -> Groups:
        is_repeated = self._groups.starts.diff() > 1
        numbers = is_repeated.cumsum(0, dtype=torch.int32) * is_repeated - 1
        # Some of these groups may stay empty. Counting the others would be a host read.
        return group_rows(numbers[self._groups.owners], self._repeats)

    def with_sums(self, rows: Tensor) -> Tensor:
        """`rows`, and after them each repeated site's sum."""
        return torch.cat([rows, active_pooling.pool(rows, self._sums(), "sum")[0]])

    def _ends(self, transposed: bool) -> tuple[Sorted, Sorted, Geometry, bool]:
        outputs = inputs = self.fine.sorted()
        if transposed:
            order = self._groups.order
            sums = self._sums().owners[order]
            inputs = Sorted(outputs.coords, order.where(sums < 0, sums + self.fine.rows))
        return outputs, inputs, self.geometry, transposed

    def _mended(self, table: Table, transposed: bool) -> Table:
        assert table.neighbors is not None and table.rows is not None
        neighbors = table.neighbors[:, : table.slots]
        if transposed:
            order, starts, owners = self._groups
            is_later = order[starts[owners[table.rows]]] != table.rows
            # Their number is known, so finding them needs no host read.
            counts = is_later.cumsum(0)
            later = torch.searchsorted(counts, torch.arange(self._repeats, device=counts.device), right=True)
            neighbors.index_fill_(1, later, -1)
        neighbors[table.offsets // 2] = table.rows
        return table

    def fresh_table(self, transposed: bool = False) -> Table:
        return self._mended(super().fresh_table(transposed), transposed)

    def _cut_tiles(self, transposed: bool) -> Table:
        return self._mended(super()._cut_tiles(transposed), transposed)

    def _list_pairs(self) -> Pairs:
        pairs, order = super()._list_pairs(), self._groups.order
        assert pairs.inputs is not None and pairs.starts is not None
        centre = pairs.starts[pairs.offsets // 2] + torch.arange(len(order), device=order.device)
        pairs.inputs[centre] = order
        return pairs


class RepeatConv(torch.autograd.Function):
    """Convolution over `RepeatLinks`. Where the rows need no gradient, the usual one serves as well."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, links: RepeatLinks) -> Tensor:
        x, weight, ctx.links = kernels.readable(x), weight.contiguous(), links
        ctx.save_for_backward(x, weight)
        return kernels.conv(x, weight, links, False, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple:
        (x, weight), links = ctx.saved_tensors, ctx.links
        _, for_weight, for_bias, _ = ctx.needs_input_grad
        if not graph_is_retained(ctx):
            del ctx.links
        bias_grad = grad.sum(0, dtype=sum_type(grad)) if for_bias else None
        grad = kernels.readable(grad)
        weight_grad = kernels.weight_gradient(x, grad, weight, links, False) if for_weight else None
        x_grad = kernels.conv(links.with_sums(grad), weight, links, False, backward=True)
        return x_grad, weight_grad, bias_grad, None

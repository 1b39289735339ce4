"""Pooling over the active sites of each window, and the way back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparsepool.checks import check_floats
from sparsepool.functional import routes
from sparsepool.functional.derivatives import derivative, keeps_records, needs_gradient
from sparsepool.functional.routes import Route
from sparsepool.kernels import pooling as ops
from sparsepool.kernels.active_pooling import at_winners, pool_groups
from sparsepool.kernels.conv import Wanted
from sparsepool.kernels.precision import widened
from sparsepool.kernels.search import reading_of
from sparsepool.kernels.tables import Links
from sparsepool.kernels.tracing import exporting, uses_sites
from sparsepool.rules.geometry import Sizes, strided_geometry
from sparsepool.rules.links import plan
from sparsepool.tensor import SparseTensor, check_sparse, on_sites


@derivative(ops.pool, keep=lambda result, features, links, mode, _: (links, mode, result.record))
def _(grad: Tensor, needs: Sequence[bool], links: Links, mode: str, record: Tensor | None) -> tuple[Tensor]:
    return (ops.pool_grad(grad, links, mode, record),)


@derivative(ops.pool_grad, keep=lambda _, grad, *others: others)
def _(rows: Tensor, needs: Sequence[bool], links: Links, mode: str, record: Tensor | None) -> tuple[Tensor]:
    if mode != "max" or record is None:
        return (ops.pool(rows, links, mode, True).out,)
    winners = reading_of(links).by_row(rows.device).T.gather(1, record.long().clamp(min=0))
    return (at_winners(rows, winners),)


def pool(features: Tensor, route: Route, mode: str) -> Tensor:
    """The "sum", "mean" or "max" of each output site's neighbours. Every row of a site counts."""
    inputs, outputs, geometry, transposed, _ = route
    if inputs.may_repeat:
        distinct, groups = inputs.distinct()
        merged = Route(distinct, outputs, geometry, transposed)
        if mode != "mean":
            return pool(pool_groups(features, groups, mode).out, merged, mode)
        rows = widened(features)
        sums = pool(torch.cat([rows, torch.ones_like(rows[:, :1])], dim=1), route, "sum")
        return (sums[:, :-1] / sums[:, -1:].clamp(min=1)).to(features.dtype)
    wanted = Wanted("plain", "plain" if needs_gradient(features) and not exporting() else "")
    return ops.pool(
        features, plan(inputs, outputs, geometry, transposed, wanted).links, mode, keeps_records(features)
    ).out


def _along(route: Route, x: SparseTensor, mode: str) -> SparseTensor:
    return on_sites(pool(check_floats("x", x.features), route, mode), route.outputs, route.steps)


@uses_sites
def _pool_windows(
    mode: str, x: SparseTensor, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes
) -> SparseTensor:
    check_sparse("x", x)
    stride = kernel_size if stride is None else stride
    geometry = strided_geometry(x._sites.dims, kernel_size, stride, padding, dilation)
    return _along(routes.strided_route(x, geometry), x, mode)


def max_pool(
    x: SparseTensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1
) -> SparseTensor:
    """The greatest of each window's active sites. A tie sends its gradient to the first offset."""
    return _pool_windows("max", x, kernel_size, stride, padding, dilation)


def avg_pool(
    x: SparseTensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1
) -> SparseTensor:
    """The mean of each window's active sites. Inactive ones do not count."""
    return _pool_windows("mean", x, kernel_size, stride, padding, dilation)


def sum_pool(
    x: SparseTensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1
) -> SparseTensor:
    """The sum of each window's active sites."""
    return _pool_windows("sum", x, kernel_size, stride, padding, dilation)


@uses_sites
def unpool(x: SparseTensor) -> SparseTensor:
    """Back over the last strided layer: each of its input sites sums the sites whose window held it."""
    check_sparse("x", x)
    return _along(routes.inverse_route(x), x, "sum")

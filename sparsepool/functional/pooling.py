"""Pooling over the active sites of each window, and the way back."""

from typing import Any

import torch
from torch import Tensor

from sparsepool.checks import check_floats
from sparsepool.functional import routes
from sparsepool.functional.graph import differentiable_once, direct_apply, graph_is_retained
from sparsepool.functional.routes import Route
from sparsepool.kernels import pooling as kernels
from sparsepool.kernels.eager import eager
from sparsepool.rules.geometry import Sizes
from sparsepool.rules.links import Links
from sparsepool.tensor import SparseTensor, check_sparse, on_sites


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: tuple[Links, bool, str]) -> Tensor:
        links, transposed, mode = ctx.plan = plan
        out, record = kernels.pool(x, links.table(transposed), mode, for_backward=True)
        ctx.save_for_backward(record)
        return out

    @staticmethod
    @differentiable_once
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (record,) = ctx.saved_tensors
        links, transposed, mode = ctx.plan
        if not graph_is_retained(ctx):
            del ctx.plan
        return kernels.gradient(grad, links.table(not transposed), mode, record), None


_apply_pool = direct_apply(_Pool)


def pool(features: Tensor, route: Route, mode: str) -> SparseTensor:
    """The "sum", "mean" or "max" of each output site's neighbours."""
    links, transposed, sites, steps = route
    if features.requires_grad and torch.is_grad_enabled():
        out = _apply_pool(features, (links, transposed, mode))
    else:
        out = kernels.pool(features, links.table(transposed), mode, for_backward=False)[0]
    return on_sites(out, sites, steps)


def _features(x: SparseTensor) -> Tensor:
    check_sparse("x", x)
    return check_floats("x", x.features)


def _pool_windows(
    mode: str, x: SparseTensor, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes
) -> SparseTensor:
    stride = kernel_size if stride is None else stride
    return pool(_features(x), routes.strided_route(x, kernel_size, stride, padding, dilation), mode)


@eager
def max_pool(
    x: SparseTensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1
) -> SparseTensor:
    """The greatest of each window's active sites. A tie sends its gradient to the first offset."""
    return _pool_windows("max", x, kernel_size, stride, padding, dilation)


@eager
def avg_pool(
    x: SparseTensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1
) -> SparseTensor:
    """The mean of each window's active sites. Inactive ones do not count."""
    return _pool_windows("mean", x, kernel_size, stride, padding, dilation)


@eager
def sum_pool(
    x: SparseTensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1
) -> SparseTensor:
    """The sum of each window's active sites."""
    return _pool_windows("sum", x, kernel_size, stride, padding, dilation)


@eager
def unpool(x: SparseTensor) -> SparseTensor:
    """Back over the last strided layer: each of its input sites sums the sites whose window held it."""
    return pool(_features(x), routes.inverse_route(x), "sum")

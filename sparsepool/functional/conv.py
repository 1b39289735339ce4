"""Convolution in its four kinds, and the autograd node that fuses it with a norm, a residual and a ReLU.

A weight is `[out, *kernel, in / groups]`.
"""

from typing import Any

import torch
from torch import Tensor

from sparsepool.checks import FLOATS, check_channels, check_device, check_floats, check_integer, check_vector
from sparsepool.functional import routes
from sparsepool.functional.batch_norm import NormState, Settings, check_norm, norm_backward, norm_forward
from sparsepool.functional.graph import differentiable_once, direct_apply, graph_is_retained
from sparsepool.functional.groups import bundles, depthwise
from sparsepool.functional.routes import Route
from sparsepool.kernels import conv as kernels
from sparsepool.kernels.backends import KERNEL_DTYPES
from sparsepool.kernels.eager import eager
from sparsepool.kernels.precision import sum_type
from sparsepool.rules.geometry import Sizes
from sparsepool.rules.links import Links
from sparsepool.tensor import SparseTensor, check_sparse, on_sites


class _Conv(torch.autograd.Function):
    """`relu(norm(conv(x) + bias) + residual)`. Without `settings` it ends at the bias."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        norm_weight: Tensor | None,
        norm_bias: Tensor | None,
        residual: Tensor | None,
        plan: tuple[Links, bool, Settings | None, bool],
    ) -> Tensor:
        links, transposed, settings, relu = ctx.plan = plan
        x = kernels.readable(x)
        out, for_norm = kernels.conv(x, weight, links, transposed, bias), ()
        if settings is not None:
            out, for_norm = norm_forward(out, norm_weight, norm_bias, residual, settings, relu)  # type: ignore[assignment]
        ctx.save_for_backward(x, weight, *for_norm)
        return out

    @staticmethod
    @differentiable_once
    def backward(ctx: Any, grad: Tensor) -> tuple:
        x, weight, *for_norm = ctx.saved_tensors
        links, transposed, settings, relu = ctx.plan
        for_x, for_weight, for_bias, _, _, for_residual, _ = ctx.needs_input_grad
        norm_grads: list[Tensor | None] = [None, None, None]
        if settings is not None:
            grad, *norm_grads = norm_backward(grad, for_norm, settings, relu, for_residual)
        if not graph_is_retained(ctx):
            del ctx.plan, for_norm
            ctx.maybe_clear_saved_tensors()
        bias_grad = grad.sum(0, dtype=sum_type(grad)) if for_bias else None
        grad = kernels.readable(grad)
        weight_grad = kernels.weight_gradient(x, grad, weight, links, transposed) if for_weight else None
        del x
        x_grad = kernels.conv(grad, weight, links, transposed, backward=True) if for_x else None
        return x_grad, weight_grad, bias_grad, *norm_grads, None


_apply_conv = direct_apply(_Conv)


def kernel_size_of(x: SparseTensor, weight: Tensor, groups: int) -> tuple[int, ...]:
    """Check a weight's shape against its input."""
    if not (isinstance(x, SparseTensor) and isinstance(weight, Tensor) and weight.dtype in FLOATS):
        check_sparse("x", x)
        check_floats("weight", weight)
    shape, channels, dims = weight.shape, x.features.shape[1], x._sites.dims
    if len(shape) != dims + 2 or shape[-1] * groups != channels or shape[0] % groups or 0 in shape:
        raise ValueError(
            f"weight is {list(shape)}, but x has {dims} axes and {channels} channels; expected "
            f"[out, {'k, ' * dims}{channels / groups:g}]"
            + f" with out a multiple of {groups}" * (groups > 1)
            + "."
        )
    return shape[1:-1]


def computed_features(x: SparseTensor, weight: Tensor) -> Tensor:
    """The features in the type that the convolution computes in. The kernels round the weight to it."""
    features = x.features
    if weight.device != features.device:
        check_device("weight", weight, "x", features)
    dtype, kind = features.dtype, "cuda" if features.is_cuda else features.device.type
    if torch.is_autocast_enabled(kind) and dtype in KERNEL_DTYPES and weight.dtype in KERNEL_DTYPES:
        wanted = torch.get_autocast_dtype(kind)
        return features if dtype is wanted else features.to(wanted)
    if weight.dtype is not dtype:
        raise TypeError(f"x is {dtype} and weight is {weight.dtype}; cast one, or use torch.autocast.")
    return features


def convolve(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    route: Route,
    norm: NormState | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
) -> SparseTensor:
    """One group's convolution of `computed_features`. A residual and a ReLU come only with a norm."""
    links, transposed, sites, steps = route
    weight, channels = weight.contiguous(), weight.shape[0]
    if bias is not None:
        bias = check_vector("bias", bias, channels, features)
    norm_weight, norm_bias, settings = check_norm(norm, channels, features) if norm else (None, None, None)
    if torch.is_grad_enabled():
        plan = (links, transposed, settings, relu)
        out = _apply_conv(features, weight, bias, norm_weight, norm_bias, residual, plan)
    elif settings and settings.training:
        out = kernels.conv(kernels.readable(features), weight, links, transposed, bias)
        out = norm_forward(out, norm_weight, norm_bias, residual, settings, relu, for_backward=False)[0]
    else:
        running = settings and (norm_weight, norm_bias, *settings[:3], None)
        out = kernels.conv(
            kernels.readable(features), weight, links, transposed, bias, running, residual, relu
        )
    return on_sites(out, sites, steps)


def convolve_groups(
    x: SparseTensor, weight: Tensor, bias: Tensor | None, groups: int, route: Route
) -> SparseTensor:
    features = computed_features(x, weight)
    if groups == 1:
        return convolve(features, weight, bias, route)
    bias = check_vector("bias", bias, weight.shape[0], features)
    if weight.shape[-1] == 1:
        out = depthwise(features, weight, bias, route)
    else:
        parts = [convolve(*bundle, route).features for bundle in bundles(features, weight, bias, groups)]
        out = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
    return on_sites(out, route.sites, route.steps)


def _size_and_groups(x: SparseTensor, weight: Tensor, groups: int) -> tuple[tuple[int, ...], int]:
    """Check what a layer checks once, when it is built."""
    groups = check_integer("groups", groups, 1)
    size = kernel_size_of(x, check_floats("weight", weight), groups)
    check_channels("weight", weight.shape[0])
    return size, groups


@eager
def submanifold_conv(
    x: SparseTensor, weight: Tensor, bias: Tensor | None = None, dilation: Sizes = 1, groups: int = 1
) -> SparseTensor:
    """Dense convolution with `padding="same"`, on the input's sites."""
    size, groups = _size_and_groups(x, weight, groups)
    return convolve_groups(x, weight, bias, groups, routes.submanifold_route(x, size, dilation))


@eager
def conv(
    x: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> SparseTensor:
    """Dense convolution, on every site whose window holds an active one."""
    size, groups = _size_and_groups(x, weight, groups)
    return convolve_groups(x, weight, bias, groups, routes.strided_route(x, size, stride, padding, dilation))


@eager
def inverse_conv(
    x: SparseTensor, weight: Tensor, bias: Tensor | None = None, groups: int = 1
) -> SparseTensor:
    """Dense transposed convolution back over the last strided layer, on that layer's input sites."""
    size, groups = _size_and_groups(x, weight, groups)
    return convolve_groups(x, weight, bias, groups, routes.inverse_route(x, size))


@eager
def conv_transpose(
    x: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    target: SparseTensor | None = None,
) -> SparseTensor:
    """Dense transposed convolution, on every site that an active one reaches, or on `target`'s alone."""
    size, groups = _size_and_groups(x, weight, groups)
    route = routes.transposed_route(x, size, stride, padding, output_padding, dilation, target)
    return convolve_groups(x, weight, bias, groups, route)

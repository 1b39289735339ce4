"""Convolution in its four kinds, and the one entry that they and every stand-in go through.

A weight is `[out, *kernel, in / groups]`, with any strides.
"""

import torch
from torch import Tensor

from sparsepool.checks import FLOATS, check_channels, check_device, check_floats, check_integer, check_vector
from sparsepool.functional import routes
from sparsepool.functional.active_pooling import merged
from sparsepool.functional.batch_norm import check_norm, normalize
from sparsepool.functional.conv_gradients import conv_block
from sparsepool.functional.derivatives import needs_gradient
from sparsepool.functional.routes import Route
from sparsepool.kernels import conv as ops
from sparsepool.kernels.active_pooling import spread_groups
from sparsepool.kernels.backends import KERNEL_DTYPES, kernels_serving
from sparsepool.kernels.batch_norm import Norm
from sparsepool.kernels.internals import in_autocast
from sparsepool.kernels.tables import Axes, Groups
from sparsepool.kernels.tracing import exporting, exporting_to_onnx, transforming, uses_sites
from sparsepool.rules.geometry import Sizes, strided_geometry, submanifold_geometry
from sparsepool.rules.links import plan
from sparsepool.rules.sites import Sites
from sparsepool.tensor import SparseTensor, check_sparse, on_sites


def convolve(
    features: Tensor,
    weight: Tensor,
    route: Route,
    *,
    bias: Tensor | None = None,
    groups: int = 1,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """`relu(norm(conv(features) + bias) + residual)` along `route`. The last two come only with a norm.

    The weight's shape has been checked. Of the rows on one site, the first goes on to other sites, and each
    gets its site's value on the way back.
    """
    features, (inputs, outputs, geometry, transposed, _) = in_computed_type(features, weight), route
    shape, dtype, is_cuda, traced = weight.shape, features.dtype, features.is_cuda, inputs.is_traced
    if bias is not None:
        bias = check_vector("bias", bias, shape[0], features)
    if norm is not None:
        norm = check_norm(norm, shape[0], features)
    if residual is not None and residual.dtype is not dtype:
        out = convolve(features, weight, route, bias=bias, groups=groups, norm=norm) + residual
        return out.relu() if relu else out
    # An exported program is planned for inference. If it is asked for a gradient, it searches again.
    learns = torch.is_grad_enabled() and not (traced and exporting())
    copies = None
    if inputs.may_repeat or outputs.may_repeat:
        features, inputs, outputs, copies = _over_repeats(features, inputs, outputs, learns)
    if groups > 1 and shape[-1] == 1 and shape[0] > groups:  # The depthwise kernel has one output a group.
        features, groups = features[:, :, None].expand(-1, -1, shape[0] // groups).flatten(1), shape[0]

    needs = (features.requires_grad, weight.requires_grad) if learns else (False, False)
    if traced:
        twin_alone = transforming() or exporting_to_onnx()
        wanted = ops.Wanted("plain") if twin_alone else ops.wanted_by(shape, groups, dtype, is_cuda, needs)
    elif inputs.coords is outputs.coords:
        wanted = ops.wanted_when_shared(shape, groups, dtype, is_cuda, needs)
    else:
        rows = outputs.coords.shape[0], inputs.coords.shape[0]
        wanted = ops.wanted_by(shape, groups, dtype, is_cuda, needs, rows)
    planned = plan(inputs, outputs, geometry, transposed, wanted)

    if groups == 1 and copies is None:
        norm_weight, norm_bias = (None, None) if norm is None else norm[:2]
        if learns and (needs[1] or needs_gradient(features, bias, residual, norm_weight, norm_bias)):
            if not traced:
                return conv_block(
                    features, weight, bias, residual, norm_weight, norm_bias, (planned, norm, relu)
                )
        elif norm is None or not norm.training:
            if planned.table is not None and (kernels := kernels_serving(features)):
                return ops.dense(kernels, features, weight, planned.table, False, bias, norm, residual, relu)
            if norm is not None:
                out = ops.conv_norm(features, weight, bias, residual, norm, planned.links, relu)
                return _noted(outputs, out)
    out = ops.conv(features, weight, bias, planned.links, groups, False)
    out = out if copies is None else spread_groups(out, copies)
    return _noted(outputs, out if norm is None else normalize(out, norm, residual, relu))


def _noted(sites: Sites, features: Tensor) -> Tensor:
    if sites.is_traced:
        sites.latest = features.detach()
    return features


def _over_repeats(
    features: Tensor, inputs: Sites, outputs: Sites, learns: bool
) -> tuple[Tensor, Sites, Sites, Groups | None]:
    """The features and the sites to convolve between, and the rows that then share each result."""
    if inputs.coords is outputs.coords:
        if learns:  # Its host read costs least at the first layer, before much is queued.
            inputs.repeated_rows()
        return features, inputs, outputs, None
    if inputs.may_repeat:
        inputs, rows = inputs.distinct()
        features = merged(features, rows, "first")
    if outputs.may_repeat and torch.is_grad_enabled():  # The reverse table finds one row a site.
        return features, inputs, *outputs.distinct()
    return features, inputs, outputs, None


def in_computed_type(features: Tensor, weight: Tensor) -> Tensor:
    """The kernels round the weight to the features' type."""
    dtype, is_cuda = features.dtype, features.is_cuda
    if not (is_cuda and weight.get_device() == features.get_device()):
        check_device("weight", weight, "x", features)
    if is_cuda and weight.dtype is dtype and not in_autocast():
        return features
    kind = "cuda" if is_cuda else features.device.type
    enabled = torch.is_autocast_enabled() if is_cuda else torch.is_autocast_enabled(kind)  # A name is slow.
    if enabled and dtype in KERNEL_DTYPES and weight.dtype in KERNEL_DTYPES:
        wanted = torch.get_autocast_dtype(kind)
        return features if dtype is wanted else features.to(wanted)
    if weight.dtype is not dtype:
        raise TypeError(f"x is {dtype} and weight is {weight.dtype}; cast one, or use torch.autocast.")
    return features


def kernel_size_of(x: SparseTensor, weight: Tensor, groups: int) -> Axes:
    """Check a weight's shape against its input."""
    if not (isinstance(x, SparseTensor) and isinstance(weight, Tensor) and weight.dtype in FLOATS):
        check_sparse("x", x)
        check_floats("weight", weight)
    shape, channels, dims = tuple(weight.shape), x.features.shape[1], x._sites.dims
    if len(shape) != dims + 2 or shape[-1] * groups != channels or shape[0] % groups or 0 in shape:
        raise ValueError(
            f"weight is {list(shape)}, but x has {dims} axes and {channels} channels; expected "
            f"[out, {'k, ' * dims}{channels / groups:g}]"
            + f" with out a multiple of {groups}" * (groups > 1)
            + "."
        )
    return shape[1:-1]


def _size_and_groups(x: SparseTensor, weight: Tensor, groups: int) -> tuple[Axes, int]:
    """Check what a layer checks once, when it is built."""
    groups = check_integer("groups", groups, 1)
    size = kernel_size_of(x, check_floats("weight", weight), groups)
    check_channels("weight", weight.shape[0])
    return size, groups


def _along(route: Route, x: SparseTensor, weight: Tensor, bias: Tensor | None, groups: int) -> SparseTensor:
    return on_sites(convolve(x.features, weight, route, bias=bias, groups=groups), route.outputs, route.steps)


@uses_sites
def submanifold_conv(
    x: SparseTensor, weight: Tensor, bias: Tensor | None = None, dilation: Sizes = 1, groups: int = 1
) -> SparseTensor:
    """Dense convolution with `padding="same"`, on the input's sites."""
    size, groups = _size_and_groups(x, weight, groups)
    route = routes.submanifold_route(x, submanifold_geometry(len(size), size, dilation))
    return _along(route, x, weight, bias, groups)


@uses_sites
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
    route = routes.strided_route(x, strided_geometry(len(size), size, stride, padding, dilation))
    return _along(route, x, weight, bias, groups)


@uses_sites
def inverse_conv(
    x: SparseTensor, weight: Tensor, bias: Tensor | None = None, groups: int = 1
) -> SparseTensor:
    """Dense transposed convolution back over the last strided layer, on that layer's input sites."""
    size, groups = _size_and_groups(x, weight, groups)
    return _along(routes.inverse_route(x, size), x, weight, bias, groups)


@uses_sites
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
    geometry = strided_geometry(len(size), size, stride, padding, dilation)
    return _along(routes.transposed_route(x, geometry, output_padding, target), x, weight, bias, groups)

"""The gradients of convolution, and the autograd node that fuses it with a norm, a residual and a ReLU.

Convolution is bilinear, so its gradients are its own two operators again, and so are theirs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsepool.functional.batch_norm import norm_gradients
from sparsepool.functional.derivatives import by_recomputing, derivative
from sparsepool.functional.meetings import admit_conv, hand_on, meet
from sparsepool.kernels import batch_norm as norms
from sparsepool.kernels import conv as ops
from sparsepool.kernels.backends import kernels_on, kernels_serving
from sparsepool.kernels.batch_norm import Norm
from sparsepool.kernels.internals import direct_apply, free_saved_tensors
from sparsepool.kernels.padding import branch
from sparsepool.kernels.precision import sum_type
from sparsepool.kernels.search import pair_fields
from sparsepool.kernels.tables import Links
from sparsepool.kernels.tracing import tracing
from sparsepool.rules.links import Plan


@derivative(
    ops.conv,
    keep=lambda _, features, weight, bias, *others: (features, weight, *others),
    inputs=lambda *args: args[:3],
    prepare=admit_conv,
)
def conv_gradients(
    grad: Tensor,
    needs: Sequence[bool],
    features: Tensor,
    weight: Tensor,
    links: Links,
    groups: int,
    backward: bool,
    *,
    node: Any,
) -> tuple[Tensor | None, ...]:
    def of_features(added: Tensor | None) -> Tensor:
        if added is not None and groups == 1 and not backward:
            return ops.add_conv_grad(grad, weight, added, links)
        own = ops.conv(grad, weight, None, links, groups, not backward)
        return own if added is None else own + added

    sides = (grad, features) if backward else (features, grad)
    return (
        meet(node, of_features) if needs[0] else None,
        ops.conv_weight_grad(*sides, weight.detach(), links, groups) if needs[1] else None,
        grad.sum(0, dtype=sum_type(grad)) if needs[2] else None,
    )


@derivative(
    ops.conv_weight_grad,
    keep=lambda _, features, grad, like, *others: (features, grad, *others),
    inputs=lambda *args: args[:2],
)
def _(
    weight: Tensor, needs: Sequence[bool], features: Tensor, grad: Tensor, links: Links, groups: int
) -> tuple[Tensor | None, ...]:
    return (
        ops.conv(grad, weight, None, links, groups, backward=True) if needs[0] else None,
        ops.conv(features, weight, None, links, groups) if needs[1] else None,
    )


def _keep_for_conv_norm(_: Tensor, *args: Any) -> tuple:
    *tensors, norm, links, relu = args
    frozen = norm._replace(running_mean=norm.running_mean.clone(), running_var=norm.running_var.clone())
    return frozen, links, relu, *tensors


@derivative(
    ops.conv_norm, keep=_keep_for_conv_norm, inputs=lambda *args: (*args[:4], args[4].weight, args[4].bias)
)
def _(
    grad: Tensor, needs: Sequence[bool], norm: Norm, links: Links, relu: bool, *tensors: Tensor | None
) -> list[Tensor | None]:
    """Only an exported program comes here, since the one kernel keeps nothing for backward."""

    def apart(features: Tensor, weight: Tensor, bias: Tensor, residual: Tensor, *affine: Tensor) -> Tensor:
        sums = ops.conv(features, weight, bias, links)
        return norms.batch_norm(sums, residual, Norm._make((*affine, *norm[2:])), relu, True).out

    return by_recomputing(apart, grad, needs, *tensors, norm.weight, norm.bias)


def _weight_grad(features: Tensor, *others: Any) -> Tensor:
    """On whichever stream is current."""
    return ops.dense_weight_grad(kernels_on(features), features, *others)


class _ConvBlock(torch.autograd.Function):
    """`conv` of one group, then `batch_norm` if there is a norm. One node for both spares the host.

    So does keeping the plan as it is: saving each of its tensors would take a tenth of a layer's time.
    """

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        norm_weight: Tensor | None,
        norm_bias: Tensor | None,
        settings: tuple[Plan, Norm | None, bool],
    ) -> Tensor:
        (planned, norm, relu), kernels = settings, kernels_serving(features)
        ctx.settings = settings
        admit_conv(ctx, features)
        if planned.table is None or kernels is None:
            out = ops.conv.run(features, weight, bias, planned.links, 1, False)
        else:
            out = ops.dense(kernels, features, weight, planned.table, False, bias)
        # Backward may search the sites, so it must fail if they have been written to.
        coords = planned.links.inputs.coords, planned.links.outputs.coords
        if norm is None:
            ctx.save_for_backward(features, weight, bias, *coords)
            return out
        operands = out, residual, norm, relu, True
        normalized, *records = norms.apply(kernels, *operands) if kernels else norms.batch_norm.run(*operands)
        ctx.save_for_backward(features, weight, bias, *coords, out, norm_weight, norm_bias, *records)
        return normalized

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple:
        features, weight, bias, _, _, *for_norm = ctx.saved_tensors
        ((links, _, reverse, pairs), norm, relu), needs = ctx.settings, ctx.needs_input_grad
        kernels = None if torch.is_grad_enabled() or tracing() else kernels_serving(grad)
        norm_grads: Sequence[Tensor | None] = None, None, None
        if norm is not None:
            sums, norm_weight, norm_bias, *records = for_norm
            norm = Norm._make((norm_weight, norm_bias, None, None, None, *norm[5:]))
            if kernels:
                grad, *norm_grads = norms.differentiate(kernels, grad, sums, norm, relu, records, needs[3])
            else:  # The sums that were saved are no part of the graph.
                sums = ops.conv(features, weight, bias, links) if torch.is_grad_enabled() else sums
                grad, *norm_grads = norm_gradients(grad, (True, needs[3]), sums, norm, relu, *records)
            del sums, records, for_norm
            if needs[3]:
                norm_grads = hand_on(ctx, 2 if bias is None else 3, norm_grads[0]), *norm_grads[1:]
        # Each tensor goes as soon as it has been read, which lowers the peak.
        if (kernels or not torch.compiler.is_dynamo_compiling()) and free_saved_tensors(ctx):
            del ctx.settings
        if not (kernels and features.shape[0] and grad.shape[0]):
            found = conv_gradients(grad, needs, features, weight, links, 1, False, node=ctx)
            return *found, *norm_grads, None
        bias_grad = grad.sum(0, dtype=sum_type(grad)) if needs[2] else None
        grad, weight_grad, features_grad = grad.contiguous(), None, None
        aside = branch() if needs[0] and needs[1] else None
        if needs[1]:
            operands = features, grad, pairs or pair_fields(links), tuple(weight.shape), weight.dtype
            weight_grad = (
                aside.beside(_weight_grad, *operands) if aside else ops.dense_weight_grad(kernels, *operands)
            )
            del operands
        del features
        if needs[0]:
            features_grad = meet(
                ctx, lambda added: ops.dense_grad(kernels, grad, weight, added, links, reverse)
            )
        if aside is not None:
            aside.join()
        return features_grad, weight_grad, bias_grad, *norm_grads, None


conv_block = direct_apply(_ConvBlock)

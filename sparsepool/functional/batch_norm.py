"""Batch norm with the residual and ReLU after it, on one process or across a group."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sparsepool.checks import check_channels, check_number, check_vector
from sparsepool.functional.derivatives import derivative, is_differentiated, keeps_records
from sparsepool.functional.meetings import admit, hand_on
from sparsepool.kernels import batch_norm as ops
from sparsepool.kernels.backends import are_vectors, kernels_serving
from sparsepool.kernels.batch_norm import Gradients, Norm, Normalized
from sparsepool.kernels.tracing import constant, tracing
from sparsepool.tensor import SparseTensor, features_of


def check_norm(norm: Norm, channels: int, x: Tensor) -> Norm:
    """A norm in a form that the kernels can apply to rows of `channels` that are like `x`."""
    tracked = norm.batches_tracked
    counts = tracked is None or (tracked.dtype, tracked.device, tracked.numel()) == (torch.int64, x.device, 1)
    if is_dynamo_compiling():
        norm = Norm(*norm[:5], constant(norm.eps), constant(norm.momentum), *norm[7:])  # type: ignore[call-arg]
    elif counts and are_vectors(x, channels, norm[:4]):
        return norm

    weight, bias, mean, variance = norm[:4]
    if (mean is None) != (variance is None) or (mean is None and (tracked is not None or not norm.training)):
        raise ValueError("running_mean and running_var must both be given, or in training both be None.")
    for name, running in ("running_mean", mean), ("running_var", variance):
        if check_vector(name, running, channels, x) is not None and not running.is_contiguous():  # type: ignore[union-attr]
            raise ValueError(f"{name} is updated in place, so it must be contiguous; got a strided view.")
    if not counts:
        raise TypeError(f"num_batches_tracked is {tracked!r}; expected one int64 on {x.device}.")
    weight = check_vector("the norm's weight", weight, channels, x)
    return Norm(weight, check_vector("the norm's bias", bias, channels, x), *norm[2:])


def without_statistics(norm: Norm) -> Norm:
    return Norm(norm.weight, norm.bias, None, None, None, *norm[5:])


@derivative(ops.sum_over_ranks, keep=lambda _, values, group: (group,))
def _(grad: Tensor, needs: Sequence[bool], group: str) -> tuple[Tensor]:
    return (ops.sum_over_ranks(grad, group),)


def _keep(
    result: Normalized, features: Tensor, residual: Tensor | None, norm: Norm, relu: bool, _: bool
) -> tuple:
    return features, without_statistics(norm), relu, *result[1:]


@derivative(
    ops.batch_norm,
    keep=_keep,
    inputs=lambda features, residual, norm, *_: (features, residual, norm.weight, norm.bias),
    prepare=admit,
)
def _(grad: Tensor, needs: Sequence[bool], *kept: Any, node: Any) -> Gradients:
    found = norm_gradients(grad, needs, *kept)
    return found._replace(residual=hand_on(node, 1, found.residual)) if needs[1] else found


def norm_gradients(grad: Tensor, needs: Sequence[bool], *kept: Any) -> Gradients:
    if is_differentiated():
        return ops.gradients_in_torch(grad, *kept, needs[1], join=ops.sum_over_ranks)  # type: ignore[call-arg, misc]
    return ops.batch_norm_grad(grad, *kept, needs[1])  # type: ignore[call-arg]


def normalize(rows: Tensor, norm: Norm, residual: Tensor | None = None, relu: bool = False) -> Tensor:
    """`relu(norm(rows) + residual)` for a norm that has been checked."""
    for_backward = keeps_records(rows, residual, norm.weight, norm.bias)
    if not for_backward and (kernels := kernels_serving(rows)):
        return ops.apply(kernels, rows.contiguous(), residual, norm, relu, False)[0]
    if not (norm.training and tracing()):
        return ops.batch_norm(rows, residual, norm, relu, for_backward).out
    out, moments, _, _ = ops.batch_norm(rows, residual, without_statistics(norm), relu, for_backward)
    if norm.batches_tracked is not None and moments is not None:
        if is_dynamo_compiling():
            ops.track_moments(moments.detach(), Norm(None, None, *norm[2:]))
        else:
            ops.track(norm, moments)
    return out


def apply_norm(x: SparseTensor | Tensor, norm: Norm, relu: bool = False) -> Any:
    """Normalise a SparseTensor's rows, or `[N, C]` or `[N, C, *]` over all but the channels."""
    features = features_of("x", x)
    shape = features.shape
    if len(shape) < 2 or shape[1] == 0:
        raise ValueError(f"x is {list(shape)}; expected [N, C] or [N, C, *], with C at least 1.")
    norm = check_norm(norm, check_channels("x", shape[1]), features)
    rows = features if len(shape) == 2 else features.movedim(1, -1).flatten(0, -2)
    out = normalize(rows.contiguous(), norm, None, relu)
    if isinstance(x, SparseTensor):
        return x.with_features(out)
    if x.dim() == 2:
        return out
    out = out.view(x.movedim(1, -1).shape).movedim(-1, 1)
    return out.contiguous() if x.is_contiguous() else out


def batch_norm(
    x: SparseTensor | Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """Torch's `batch_norm` over the active rows. A single row in training gives the bias."""
    tracking = training and running_mean is not None
    tracked = features_of("x", x).new_zeros((), dtype=torch.int64) if tracking else None
    eps, momentum = check_number("eps", eps, 0), check_number("momentum", momentum, 0, 1)
    return apply_norm(
        x, Norm(weight, bias, running_mean, running_var, tracked, eps, momentum, bool(training))
    )

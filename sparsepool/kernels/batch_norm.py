"""Batch norm over contiguous rows `[N, C]`: each kernel of csrc/interface/batch_norm.h, after its twin."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsepool.kernels.backends import run, serves

_MAX_PARTIALS = 512


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    eps: float
    moments: (
        Tensor | None
    )  # [3, C]: the batch's count, mean and biased variance. None to use the running ones.


def widened(x: Tensor) -> Tensor:
    """`x` in the type that sums are kept in."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _partials(x: Tensor) -> Tensor:
    return x.new_empty((_MAX_PARTIALS, 2, x.shape[1]), dtype=torch.float32)


def moments(x: Tensor) -> Tensor:
    rows, channels = x.shape
    if not serves(x):
        x = widened(x)
        mean = x.sum(0) / max(rows, 1)
        return torch.stack([torch.full_like(mean, rows), mean, (x - mean).square().sum(0) / max(rows, 1)])
    result = x.new_empty((3, channels), dtype=torch.float32)
    run("batch_moments", x, x.dtype, rows, channels, result, _partials(x))
    return result


def _standardised(x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """`x` with mean 0 and variance 1, and the factor that scaled it."""
    mean, variance = (norm.running_mean, norm.running_var) if norm.moments is None else norm.moments[1:]
    assert mean is not None and variance is not None
    x = widened(x)
    factor = (variance.to(x.dtype) + norm.eps).rsqrt()
    return (x - mean) * factor, factor


def activate(x: Tensor, norm: Norm | None, residual: Tensor | None, relu: bool) -> Tensor:
    """`relu(norm(x) + residual)` in plain torch, not yet rounded."""
    if norm is not None:
        x = _standardised(x, norm)[0]
        x = x if norm.weight is None else x * norm.weight
        x = x if norm.bias is None else x + norm.bias
    x = x if residual is None else x + residual
    return x.relu() if relu else x


def _track(norm: Norm, batches_tracked: Tensor, momentum: float) -> None:
    assert norm.moments is not None and norm.running_mean is not None and norm.running_var is not None
    count, mean, variance = norm.moments
    if count[0] > 1:
        batches_tracked += 1
        share = momentum if momentum >= 0 else 1 / int(batches_tracked)
        for running, new in (norm.running_mean, mean), (norm.running_var, variance * count / (count - 1)):
            running.copy_(running.to(new.dtype).lerp(new, share))


def normalize(
    x: Tensor,
    norm: Norm,
    residual: Tensor | None,
    relu: bool,
    for_backward: bool,
    batches_tracked: Tensor | None,
    momentum: float,
) -> tuple[Tensor, Tensor | None]:
    """`relu(norm(x) + residual)`, and for backward a record of what the ReLU let through.

    Given `batches_tracked`, the running statistics move towards the moments.
    """
    if not serves(x):
        if batches_tracked is not None:
            _track(norm, batches_tracked, momentum)
        out = activate(x, norm, residual, relu)
        return out.to(x.dtype), out != 0 if relu and for_backward else None
    rows, channels = x.shape
    out = torch.empty_like(x)
    passed = x.new_empty((rows, (channels + 7) // 8), dtype=torch.uint8) if relu and for_backward else None
    run(
        "batch_norm", x, x.dtype, rows, channels, norm, residual, relu, out, passed, batches_tracked, momentum
    )
    return out, passed


def _through_relu(grad: Tensor, passed: Tensor | None) -> Tensor:
    return widened(grad if passed is None else grad.where(passed, 0))


def _backward_fields(grad: Tensor, x: Tensor, norm: Norm, passed: Tensor | None) -> tuple:
    return (grad, grad.stride(0), x, x.dtype, *x.shape, norm, passed)


def gradient_sums(
    grad: Tensor, x: Tensor, norm: Norm, passed: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The two sums that `gradient` needs, and the gradients of the weight and the bias."""
    weight_grad = None if norm.weight is None else torch.empty_like(norm.weight)
    bias_grad = None if norm.bias is None else torch.empty_like(norm.bias)
    if not serves(x):
        grad = _through_relu(grad, passed)
        sums = torch.stack([grad.sum(0), (grad * _standardised(x, norm)[0]).sum(0)])
        for parameter_grad, total in zip((bias_grad, weight_grad), sums, strict=True):
            if parameter_grad is not None:
                parameter_grad.copy_(total)
    else:
        sums = x.new_empty((2, x.shape[1]), dtype=torch.float32)
        fields = _backward_fields(grad, x, norm, passed)
        run("batch_norm_sums", sums, fields, bias_grad, weight_grad, _partials(x))
    return sums, weight_grad, bias_grad


def gradient(
    grad: Tensor, x: Tensor, norm: Norm, passed: Tensor | None, sums: Tensor, for_residual: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `x` and of the residual."""
    if not serves(x):
        x_grad = grad = _through_relu(grad, passed)
        standardised, factor = _standardised(x, norm)
        if norm.moments is not None:
            x_grad = grad - (sums[0] + standardised * sums[1]) / norm.moments[0]
        x_grad = x_grad * (factor if norm.weight is None else factor * norm.weight)
        return x_grad.to(x.dtype), grad.to(x.dtype) if for_residual else None
    x_grad = torch.empty_like(x)
    residual_grad = torch.empty_like(x) if for_residual else None
    run("batch_norm_grad", sums, _backward_fields(grad, x, norm, passed), x_grad, residual_grad)
    return x_grad, residual_grad

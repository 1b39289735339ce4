"""Batch norm over contiguous rows `[N, C]`: each kernel of csrc/interface/batch_norm.h, after its twin."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sparsepool.kernels.backends import kernels_on, serves
from sparsepool.kernels.precision import widened

Join = Callable[[Tensor], Tensor]
# Of x, the weight, the bias and the residual.
Gradients = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    eps: float
    # [3, C]: the batch's count, mean and biased variance. None to use the running ones.
    moments: Tensor | None


def moments(x: Tensor) -> Tensor:
    rows, channels = x.shape
    if not serves(x):
        x = widened(x)
        mean = x.sum(0) / max(rows, 1)
        return torch.stack([torch.full_like(mean, rows), mean, (x - mean).square().sum(0) / max(rows, 1)])
    result = x.new_empty((3, channels), dtype=torch.float32)
    kernels_on(x).batch_moments(x, x.dtype, rows, channels, result)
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
    state: tuple,
    training: bool,
    batch: Tensor | None,
    residual: Tensor | None,
    relu: bool,
    for_backward: bool,
    batches_tracked: Tensor | None,
    momentum: float,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`relu(norm(x) + residual)`, the moments that it used, and what backward needs to know of the ReLU.

    `state` is a Norm without its moments. In training those are `batch`, or else those of `x`. Given
    `batches_tracked`, the running statistics move towards them.
    """
    if not serves(x):
        norm = Norm._make((*state, moments(x) if training and batch is None else batch))
        if batches_tracked is not None:
            _track(norm, batches_tracked, momentum)
        out = activate(x, norm, residual, relu)
        return out.to(x.dtype), norm.moments, out != 0 if relu and for_backward else None
    kernels, (rows, channels), dtype = kernels_on(x), x.shape, x.dtype
    kernel, passed = kernels.batch_norm, None
    if training and batch is None:
        kernel, batch = kernels.whole_batch_norm, kernels.empty((3, channels), (channels, 1), torch.float32)
    if relu and for_backward and not (residual is None and x.is_cuda):
        passed = kernels.empty((rows * ((channels + 7) // 8),), (1,), torch.uint8)
    out = kernels.empty((rows, channels), (channels, 1), dtype)
    kernel(x, dtype, rows, channels, (*state, batch), residual, relu, out, passed, batches_tracked, momentum)
    return out, batch, passed


def _portable_gradients(
    grad: Tensor, x: Tensor, norm: Norm, passed: Tensor | None, for_residual: bool, join: Join | None
) -> Gradients:
    x_grad = grad = widened(grad if passed is None else grad.where(passed, 0))
    standardised, factor = _standardised(x, norm)
    own = torch.stack([grad.sum(0), (grad * standardised).sum(0)])
    if norm.moments is not None:
        sums = join(own.clone()) if join else own
        x_grad = grad - (sums[0] + standardised * sums[1]) / norm.moments[0]
    return (
        (x_grad * (factor if norm.weight is None else factor * norm.weight)).to(x.dtype),
        None if norm.weight is None else own[1].to(norm.weight.dtype),
        None if norm.bias is None else own[0].to(norm.bias.dtype),
        grad.to(x.dtype) if for_residual else None,
    )


def gradients(
    grad: Tensor,
    x: Tensor,
    norm: tuple,
    relu: bool,
    passed: Tensor | None,
    for_residual: bool,
    join: Join | None,
) -> Gradients:
    """`norm` has the fields of a Norm. `join` turns this rank's sums into those of all ranks."""
    if not serves(x):
        return _portable_gradients(grad, x, Norm._make(norm), passed, for_residual, join)
    kernels, (rows, channels), dtype, weight, bias = kernels_on(x), x.shape, x.dtype, norm[0], norm[1]
    pitch, step = grad.stride()
    if step != 1:
        grad, pitch = grad.contiguous(), channels
    x_grad = kernels.empty((rows, channels), (channels, 1), dtype)
    residual_grad = kernels.empty((rows, channels), (channels, 1), dtype) if for_residual else None
    weight_grad = None if weight is None else kernels.empty((channels,), (1,), weight.dtype)
    bias_grad = None if bias is None else kernels.empty((channels,), (1,), bias.dtype)
    source = grad, pitch, x, dtype, rows, channels, norm, passed, relu and passed is None
    if join is None:
        kernels.whole_batch_norm_grad(x_grad, residual_grad, source, bias_grad, weight_grad)
    else:
        sums = kernels.empty((2, channels), (channels, 1), torch.float32)
        kernels.batch_norm_sums(sums, source, bias_grad, weight_grad)
        kernels.batch_norm_grad(join(sums), source, x_grad, residual_grad)
    return x_grad, weight_grad, bias_grad, residual_grad

"""Local response normalisation: its kernel, and its portable twin, which autograd differentiates."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsepool.kernels.backends import kernels_on
from sparsepool.kernels.precision import widened

_MAX_REGISTER_REACH = 4  # See csrc/interface/local_response_norm.h.


class Window(NamedTuple):
    """y[c] = x[c] * (k + alpha * sum(x[j]^2))^-beta, with j from c - below to c + above."""

    below: int
    above: int
    k: float
    alpha: float
    beta: float


def dense(x: Tensor) -> Tensor:
    """`x` itself if some order of its axes is contiguous, as with channels-last strides, and else a copy."""
    if x.is_contiguous():
        return x
    slowest_first = sorted(range(x.ndim), key=x.stride, reverse=True)
    return x if x.permute(slowest_first).is_contiguous() else x.contiguous()


def normalize(x: Tensor, dim: int, window: Window, grad: Tensor | None = None) -> Tensor:
    """The result, or given its `grad` the gradient by `x`. Both have the strides of `x`, which is dense."""
    out = torch.empty_like(x)
    if x.numel() == 0:
        return out
    if grad is not None and grad.stride() != x.stride():
        grad = torch.empty_like(x).copy_(grad)
    channels = x.shape[dim]
    inner = x.stride(dim) if channels > 1 else 1
    layout = x.numel() // (channels * inner), channels, inner
    needs_pulls = grad is not None and x.is_cuda and window.above > _MAX_REGISTER_REACH
    pulls = torch.empty_like(x, dtype=torch.float32) if needs_pulls else None
    kernels_on(x).local_response_norm(x, x.dtype, layout, window, grad, out, pulls)
    return out


def portable(x: Tensor, dim: int, window: Window) -> Tensor:
    if x.numel() == 0:
        return x.clone()
    wide = widened(x)
    squares = F.pad(wide.square().movedim(dim, -1), (window.below, window.above))
    sums = squares.unfold(-1, window.below + 1 + window.above, 1).sum(-1).movedim(-1, dim)
    return (wide * (window.k + window.alpha * sums) ** -window.beta).to(x.dtype)

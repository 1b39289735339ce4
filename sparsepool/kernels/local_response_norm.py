"""Local response normalisation: its kernel, and its twin, which autograd differentiates."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsepool.kernels.backends import kernels_on
from sparsepool.kernels.operators import operator
from sparsepool.kernels.padding import refuse_padded
from sparsepool.kernels.precision import widened


class ResponseWindow(NamedTuple):
    """y[c] = x[c] * (k + alpha * sum(x[j]^2))^-beta, with j from c - below to c + above."""

    below: int
    above: int
    k: float
    alpha: float
    beta: float


def _room(x: Tensor, *_: object) -> Tensor:
    """It has the strides of `x` if those leave no gaps, as with channels last."""
    return torch.empty_like(x)


def _laid_out_as(out: Tensor, values: Tensor) -> Tensor:
    return values if values.stride() == out.stride() else torch.empty_like(out).copy_(values)


def _run(x: Tensor, dim: int, window: ResponseWindow, grad: Tensor | None) -> Tensor:
    out, kernels = _room(x), kernels_on(x)
    if x.numel():
        channels = x.shape[dim]
        inner = out.stride(dim) if channels > 1 else 1
        needs_pulls = grad is not None and x.is_cuda and window.above > kernels.kMaxRegisterReach
        kernels.local_response_norm(
            features=_laid_out_as(out, x),
            dtype=x.dtype,
            layout={"outer": x.numel() // (channels * inner), "channels": channels, "inner": inner},
            window=window,
            grad=None if grad is None else _laid_out_as(out, grad),
            out=out,
            pulls=torch.empty_like(out, dtype=torch.float32) if needs_pulls else None,
        )
    return out


def in_torch(x: Tensor, dim: int, window: ResponseWindow) -> Tensor:
    wide, channels = widened(x), x.shape[dim]
    squares = F.pad(wide.square().movedim(dim, -1), (window.below, window.above))
    shifts = range(window.below + 1 + window.above)
    sums = sum((squares.narrow(-1, shift, channels) for shift in shifts[1:]), squares.narrow(-1, 0, channels))
    return (wide * (window.k + window.alpha * sums.movedim(-1, dim)) ** -window.beta).to(x.dtype)


@operator(fake=_room, twin=in_torch)
def local_response_norm(x: Tensor, dim: int, window: ResponseWindow) -> Tensor:
    refuse_padded((x.shape[dim],), "it has a local response norm across the rows")
    return _run(x, dim, window, None)


@operator(fake=_room)
def local_response_norm_grad(x: Tensor, grad: Tensor, dim: int, window: ResponseWindow) -> Tensor:
    return _run(x, dim, window, grad)

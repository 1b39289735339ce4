"""Batch norm with the residual and ReLU after it, on one process or across a group."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sparsepool.checks import check_channels, check_number, check_vector
from sparsepool.functional.graph import differentiable_once
from sparsepool.kernels import batch_norm as kernels
from sparsepool.kernels.backends import KERNEL_DTYPES
from sparsepool.kernels.eager import eager
from sparsepool.tensor import SparseTensor, features_of


class Settings(NamedTuple):
    """All of a norm but its weight and bias, which autograd must see as arguments of their own."""

    running_mean: Tensor | None
    running_var: Tensor | None
    eps: float
    training: bool  # Whether to normalise by the batch's own moments.
    batches_tracked: Tensor | None  # None to leave the running statistics alone.
    momentum: float | None
    group: Any  # The ranks to synchronise over, or None.
    rank_weight: float | None = None  # This rank's weight in the joined moments, if not its count of rows.


NormState = tuple[Tensor | None, Tensor | None, Settings]  # weight, bias, and the rest


def check_norm(state: NormState, channels: int, x: Tensor) -> NormState:
    """A norm's state, in a form that the kernels can apply to rows of `channels` that are like `x`."""
    weight, bias, settings = state
    mean, variance, _, training, tracked, _, _, _ = settings
    # The usual state passes in a few quick tests.
    shape, device = (channels,), x.device
    for vector in weight, bias, mean, variance:
        if not (
            isinstance(vector, Tensor)
            and vector.dtype in KERNEL_DTYPES
            and vector.shape == shape
            and vector.device == device
            and vector.is_contiguous()
        ):
            break
    else:
        if tracked is None or (tracked.dtype, tracked.device, tracked.numel()) == (torch.int64, device, 1):
            return state

    if (mean is None) != (variance is None) or (mean is None and (tracked is not None or not training)):
        raise ValueError("running_mean and running_var must both be given, or in training both be None.")
    for name, running in ("running_mean", mean), ("running_var", variance):
        if check_vector(name, running, channels, x) is not running:
            raise ValueError(f"{name} is updated in place, so it must be contiguous; got a strided view.")
    if tracked is not None and (tracked.dtype, tracked.device, tracked.numel()) != (torch.int64, x.device, 1):
        raise TypeError(f"num_batches_tracked is {tracked!r}; expected one int64 on {x.device}.")
    weight = check_vector("the norm's weight", weight, channels, x)
    return weight, check_vector("the norm's bias", bias, channels, x), settings


def _joined_moments(moments: Tensor, group: Any, rank_weight: float | None) -> tuple[Tensor, Tensor | None]:
    """The moments of all ranks' rows, and given a `rank_weight`, how many rows each of ours counts for.

    Every rank adds in the same order, and gets the same bits.
    """
    ranks = dist.get_world_size(group)
    if ranks < 1:
        raise ValueError(
            f"rank {dist.get_rank()} is not in its norm's process_group; give it one that it is in."
        )
    if rank_weight is not None:
        moments = torch.cat([moments, moments[:1].sign() * rank_weight])
    gathered = moments.new_empty((ranks, *moments.shape))
    dist.all_gather(list(gathered), moments, group)
    counts, means, variances, *given = gathered.unbind(1)
    count = counts.sum(0)
    weights, total = (given[0], given[0].sum(0)) if given else (counts, count)
    shares = weights / total.clamp(min=1)
    mean = (shares * means).sum(0)
    joined = torch.stack([count, mean, (shares * (variances + (means - mean).square())).sum(0)])
    return joined, shares[dist.get_rank(group)] * count / moments[0].clamp(min=1) if given else None


def norm_forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    settings: Settings,
    relu: bool,
    for_backward: bool = True,
) -> tuple[Tensor, tuple[Tensor | None, ...]]:
    """The result, and the tensors to save for `norm_backward`."""
    running_mean, running_var, eps, training, tracked, momentum, group, rank_weight = settings
    batch = row_weight = None
    if training and group is not None:
        batch, row_weight = _joined_moments(kernels.moments(x), group, rank_weight)
    state, momentum = (weight, bias, running_mean, running_var, eps), -1.0 if momentum is None else momentum
    out, batch, passed = kernels.normalize(
        x, state, training, batch, residual, relu, for_backward, tracked, momentum
    )
    return out, (x, weight, bias, batch, passed, row_weight)


def _joined_sums(group: Any, row_weight: Tensor | None, sums: Tensor) -> Tensor:
    dist.all_reduce(sums, group=group)
    return sums if row_weight is None else sums * row_weight


def norm_backward(
    grad: Tensor, saved: Sequence, settings: Settings, relu: bool, for_residual: bool
) -> kernels.Gradients:
    x, weight, bias, batch, passed, row_weight = saved
    mean, variance, eps, training, _, _, group, _ = settings
    join = functools.partial(_joined_sums, group, row_weight) if training and group is not None else None
    # In training the running statistics play no part.
    norm = (weight, bias, None, None, eps, batch) if training else (weight, bias, mean, variance, eps, None)
    return kernels.gradients(grad, x, norm, relu, passed, for_residual, join)


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: Settings, relu: bool
    ) -> Tensor:
        out, saved = norm_forward(x, weight, bias, None, settings, relu)
        ctx.save_for_backward(*saved)
        ctx.settings, ctx.relu = settings, relu
        return out

    @staticmethod
    @differentiable_once
    def backward(ctx: Any, grad: Tensor) -> tuple:
        return *norm_backward(grad, ctx.saved_tensors, ctx.settings, ctx.relu, False)[:3], None, None


def apply_norm(x: SparseTensor | Tensor, state: NormState, relu: bool = False) -> Any:
    """Normalise a SparseTensor's rows, or `[N, C]` or `[N, C, *]` over all but the channels."""
    features = features_of("x", x)
    shape = features.shape
    if len(shape) < 2 or shape[1] == 0:
        raise ValueError(f"x is {list(shape)}; expected [N, C] or [N, C, *], with C at least 1.")
    weight, bias, settings = check_norm(state, check_channels("x", shape[1]), features)
    rows = (features if len(shape) == 2 else features.movedim(1, -1).flatten(0, -2)).contiguous()
    if torch.is_grad_enabled():
        out = _BatchNorm.apply(rows, weight, bias, settings, relu)
    else:
        out = norm_forward(rows, weight, bias, None, settings, relu, for_backward=False)[0]
    if isinstance(x, SparseTensor):
        return x.with_features(out)
    if x.dim() == 2:
        return out
    out = out.view(x.movedim(1, -1).shape).movedim(-1, 1)
    return out.contiguous() if x.is_contiguous() else out


@eager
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
    settings = Settings(running_mean, running_var, eps, bool(training), tracked, momentum, None)
    return apply_norm(x, (weight, bias, settings))

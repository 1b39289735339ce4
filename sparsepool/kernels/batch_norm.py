"""Batch norm over rows `[N, C]`: the kernels of csrc/interface/batch_norm.h, and their twins.

Moments are `[3, C]`: the count, the mean and the biased variance.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sparsepool.kernels.backends import Kernels, kernels_on
from sparsepool.kernels.internals import process_group_named
from sparsepool.kernels.operators import operator
from sparsepool.kernels.padding import count_of
from sparsepool.kernels.precision import sum_type, widened
from sparsepool.kernels.tracing import transforming


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    # Given this, the running statistics move. An operator with a derivative may not write, so gets none.
    batches_tracked: Tensor | None
    eps: float
    momentum: float  # Negative for the plain average of all batches.
    training: bool  # Whether to normalise by the batch's own moments.
    group: str = ""  # The name of the ranks to synchronise over, if any.
    rank_weight: int = -1  # This rank's weight in the joined moments. If negative, its count of rows.

    def fields(self, moments: Tensor | None) -> dict:
        return {
            "weight": self.weight,
            "bias": self.bias,
            "running_mean": self.running_mean,
            "running_var": self.running_var,
            "eps": self.eps,
            "moments": moments,
        }


Norm.moments = None  # type: ignore[attr-defined]  # With this, a kernel can read the tuple as it is.


class Normalized(NamedTuple):
    out: Tensor
    # What backward reads, in place of running statistics that may move before it does.
    moments: Tensor | None  # In eval mode, the mean and the variance alone.
    passed: Tensor | None  # A bit for each value that the ReLU let through, unless the features tell.
    row_weight: Tensor | None  # With a rank_weight: how many rows each of ours counts for.


class Gradients(NamedTuple):
    features: Tensor
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def _ranks(name: str) -> "dist.ProcessGroup":
    if transforming():
        raise RuntimeError("a synchronised norm in training supports neither torch.func nor forward mode.")
    return process_group_named(name)


@operator(fake=lambda values, group: values.new_empty(values.shape))
def sum_over_ranks(values: Tensor, group: str) -> Tensor:
    total = values.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=_ranks(group))
    return total


def _joined(moments: Tensor, norm: Norm) -> tuple[Tensor, Tensor | None]:
    """The moments of all ranks' rows, and the row weight. Every rank adds in the same order."""
    group = _ranks(norm.group)
    if norm.rank_weight >= 0:
        moments = torch.cat([moments, moments[:1].sign() * norm.rank_weight])
    gathered = moments.new_empty((dist.get_world_size(group), *moments.shape))
    dist.all_gather(list(gathered), moments, group)
    counts, means, variances, *given = gathered.unbind(1)
    count = counts.sum(0)
    weights, total = (given[0], given[0].sum(0)) if given else (counts, count)
    shares = weights / total.clamp(min=1)
    mean = (shares * means).sum(0)
    joined = torch.stack([count, mean, (shares * (variances + (means - mean).square())).sum(0)])
    return joined, shares[dist.get_rank(group)] * count / moments[0].clamp(min=1) if given else None


def track(norm: Norm, moments: Tensor) -> None:
    """Move the running statistics towards the moments, if those count over one row."""
    assert norm.running_mean is not None and norm.running_var is not None and norm.batches_tracked is not None
    count, mean, variance = moments.detach().unbind()
    counts = count > 1
    norm.batches_tracked.add_(counts[0])
    share = norm.momentum if norm.momentum >= 0 else norm.batches_tracked.to(mean.dtype).reciprocal()
    for running, new in (norm.running_mean, mean), (norm.running_var, variance * (count / (count - 1))):
        running.copy_(torch.where(counts, (1 - share) * running.to(new.dtype) + share * new, running))


@operator(
    fake=lambda *_: None,
    twin=lambda moments, norm: track(norm, moments),
    writes=("norm_running_mean", "norm_running_var", "norm_batches_tracked"),
)
def track_moments(moments: Tensor, norm: Norm) -> None:
    """`track` for a compiled program, in one launch where Inductor would take two."""
    kernels_on(moments).track_moments(
        norm=norm.fields(moments),
        channels=moments.shape[1],
        batches_tracked=norm.batches_tracked,
        momentum=norm.momentum,
    )


def activate(
    x: Tensor, norm: Norm, mean: Tensor | None, variance: Tensor | None, residual: Tensor | None, relu: bool
) -> Tensor:
    """`relu(norm(x) + residual)` in plain torch, not yet rounded."""
    assert mean is not None and variance is not None
    x = widened(x)
    factor = (variance.to(x.dtype) + norm.eps).rsqrt()
    x = (x - mean) * (factor if norm.weight is None else factor * norm.weight)
    x = x if norm.bias is None else x + norm.bias
    x = x if residual is None else x + residual
    return x.relu() if relu else x


def _keeps_bits(features: Tensor, residual: Tensor | None, relu: bool) -> bool:
    return relu and not (residual is None and features.is_cuda)


def _frozen(norm: Norm) -> Tensor:
    return torch.stack([norm.running_mean, norm.running_var])  # type: ignore[list-item]


def _bit_values(like: Tensor) -> Tensor:
    return 2 ** torch.arange(8, dtype=torch.uint8, device=like.device)


def _twin(
    features: Tensor, residual: Tensor | None, norm: Norm, relu: bool, for_backward: bool
) -> Normalized:
    row_weight = passed = None
    if norm.training:
        wide = widened(features)
        count = wide.new_full(wide.shape[1:], features.shape[0])
        mean = wide.sum(0) / count.clamp(min=1)
        moments = torch.stack([count, mean, (wide - mean).square().sum(0) / count.clamp(min=1)])
        if norm.group:
            moments, row_weight = _joined(moments, norm)
        if norm.batches_tracked is not None:
            track(norm, moments)
    else:
        moments = _frozen(norm)
    out = activate(features, norm, moments[-2], moments[-1], residual, relu)
    if for_backward and _keeps_bits(features, residual, relu):
        bits = torch.nn.functional.pad(out != 0, (0, -out.shape[1] % 8)).unflatten(1, (-1, 8))
        passed = (bits * _bit_values(out)).sum(2, dtype=torch.uint8)
    kept = moments if norm.training or for_backward else None
    return Normalized(out.to(features.dtype).contiguous(), kept, passed, row_weight)


def _fake(
    features: Tensor, residual: Tensor | None, norm: Norm, relu: bool, for_backward: bool
) -> Normalized:
    (rows, channels), new = features.shape, features.new_empty
    moments = new((3, channels), dtype=sum_type(features)) if norm.training else None
    keeps_bits = for_backward and _keeps_bits(features, residual, relu)
    return Normalized(
        new((rows, channels)),
        _frozen(norm) if for_backward and not norm.training else moments,
        new((rows, (channels + 7) // 8), dtype=torch.uint8) if keeps_bits else None,
        new(channels, dtype=sum_type(features)) if norm.group and norm.rank_weight >= 0 else None,
    )


@operator(
    fake=_fake, twin=_twin, standard=lambda x, residual, norm, relu, _: _twin(x, residual, norm, relu, False)
)
def batch_norm(
    features: Tensor, residual: Tensor | None, norm: Norm, relu: bool, for_backward: bool
) -> Normalized:
    """`relu(norm(features) + residual)`."""
    return Normalized(*apply(kernels_on(features), features.contiguous(), residual, norm, relu, for_backward))


def apply(
    kernels: Kernels, features: Tensor, residual: Tensor | None, norm: Norm, relu: bool, for_backward: bool
) -> tuple:
    """The fields of `batch_norm`, for contiguous features."""
    (rows, channels), dtype = features.shape, features.dtype
    kernel, count, moments, passed, row_weight = kernels.batch_norm, count_of(rows), None, None, None
    if norm.training:
        moments = kernels.empty((3, channels), (channels, 1), torch.float32)
        if norm.group:
            kernels.batch_moments(
                features=features, dtype=dtype, rows=rows, count=count, channels=channels, moments=moments
            )
            moments, row_weight = _joined(moments, norm)
        else:
            kernel = kernels.whole_batch_norm
    if for_backward and _keeps_bits(features, residual, relu):
        passed = kernels.empty((rows, (channels + 7) // 8), ((channels + 7) // 8, 1), torch.uint8)
    out = kernels.empty((rows, channels), (channels, 1), dtype)
    kernel(
        features=features,
        dtype=dtype,
        rows=rows,
        count=count,
        channels=channels,
        norm=norm.fields(moments),
        residual=None if residual is None else residual.contiguous(),
        relu=relu,
        out=out,
        passed=passed,
        batches_tracked=norm.batches_tracked,
        momentum=norm.momentum,
    )
    return out, _frozen(norm) if for_backward and not norm.training else moments, passed, row_weight


def gradients_in_torch(
    grad: Tensor,
    features: Tensor,
    norm: Norm,
    relu: bool,
    moments: Tensor,
    passed: Tensor | None,
    row_weight: Tensor | None,
    for_residual: bool,
    join: Callable[[Tensor, str], Tensor] = sum_over_ranks.run,
) -> Gradients:
    """With a `join` that autograd follows, they can be differentiated again."""

    def total(sums: Tensor) -> Tensor:
        return join(sums, norm.group) if norm.group else sums

    def weighted(sums: Tensor) -> Tensor:
        return (sums if row_weight is None else sums * row_weight) / moments[0].clamp(min=1)

    x, grad, (mean, variance) = widened(features), widened(grad), moments[-2:].unbind()
    if passed is not None:
        grad = grad.where((passed[..., None] & _bit_values(x)).flatten(1)[:, : x.shape[1]] != 0, 0)
    elif relu:
        grad = grad.where(activate(x.detach(), norm, mean, variance, None, True) != 0, 0)
    if norm.training and torch.is_grad_enabled():
        mean = total(weighted(x.sum(0)))
        variance = total(weighted((x - mean).square().sum(0)))
    factor = (variance.to(x.dtype) + norm.eps).rsqrt()
    standardised, x_grad = (x - mean) * factor, grad
    own = torch.stack([grad.sum(0), (grad * standardised).sum(0)])
    if norm.training:
        means = weighted(total(own))
        x_grad = grad - means[0] - standardised * means[1]
    return Gradients(
        (x_grad * (factor if norm.weight is None else factor * norm.weight)).to(features.dtype).contiguous(),
        grad.to(features.dtype, copy=True, memory_format=torch.contiguous_format) if for_residual else None,
        None if norm.weight is None else own[1].to(norm.weight.dtype, copy=True),
        None if norm.bias is None else own[0].to(norm.bias.dtype, copy=True),
    )


def _fake_gradients(grad: Tensor, features: Tensor, norm: Norm, *others: object) -> Gradients:
    likes = features, features if others[-1] else None, norm.weight, norm.bias
    return Gradients(*(None if like is None else like.new_empty(like.shape) for like in likes))  # type: ignore[arg-type]


@operator(fake=_fake_gradients, twin=gradients_in_torch)
def batch_norm_grad(
    grad: Tensor,
    features: Tensor,
    norm: Norm,
    relu: bool,
    moments: Tensor,
    passed: Tensor | None,
    row_weight: Tensor | None,
    for_residual: bool,
) -> Gradients:
    """The norm has no running statistics here. The moments stand for them."""
    records = moments, passed, row_weight
    return Gradients(
        *differentiate(kernels_on(grad), grad, features.contiguous(), norm, relu, records, for_residual)
    )


def differentiate(
    kernels: Kernels,
    grad: Tensor,
    features: Tensor,
    norm: Norm,
    relu: bool,
    records: Sequence,
    for_residual: bool,
) -> tuple:
    """The fields of `batch_norm_grad`, for contiguous features. `records` come from `apply`."""
    moments, passed, row_weight = records
    (rows, channels), dtype, weight, bias = features.shape, features.dtype, norm.weight, norm.bias
    pitch, step = grad.stride()
    if step != 1:
        grad, pitch = grad.contiguous(), channels
    if not norm.training:
        norm = norm._replace(running_mean=moments[0], running_var=moments[1])
    source = {
        "grad": grad,
        "grad_pitch": pitch,
        "features": features,
        "dtype": dtype,
        "rows": rows,
        "count": count_of(rows),
        "channels": channels,
        "norm": norm.fields(moments if norm.training else None),
        "passed": passed,
        "redo_relu": relu and passed is None,
    }
    x_grad = kernels.empty((rows, channels), (channels, 1), dtype)
    residual_grad = kernels.empty((rows, channels), (channels, 1), dtype) if for_residual else None
    weight_grad = None if weight is None else kernels.empty((channels,), (1,), weight.dtype)
    bias_grad = None if bias is None else kernels.empty((channels,), (1,), bias.dtype)
    if norm.group:
        sums = kernels.empty((2, channels), (channels, 1), torch.float32)
        kernels.batch_norm_sums(from_=source, sums=sums, weight_grad=weight_grad, bias_grad=bias_grad)
        dist.all_reduce(sums, group=_ranks(norm.group))
        sums = sums if row_weight is None else sums * row_weight
        kernels.batch_norm_grad(from_=source, sums=sums, features_grad=x_grad, residual_grad=residual_grad)
    else:
        kernels.whole_batch_norm_grad(
            from_=source,
            features_grad=x_grad,
            residual_grad=residual_grad,
            weight_grad=weight_grad,
            bias_grad=bias_grad,
        )
    return x_grad, residual_grad, weight_grad, bias_grad

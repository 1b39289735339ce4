"""Operators of `mmcv.ops`, with its arguments and state keys."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from sparsepool import functional
from sparsepool.checks import check_choice, check_floats, check_integer, check_number
from sparsepool.functional.batch_norm import apply_norm
from sparsepool.functional.focal_loss import REDUCTIONS, _check_labels
from sparsepool.kernels.batch_norm import Norm
from sparsepool.nn.batch_norm import group_name, norm_of
from sparsepool.nn.module import SparseModule
from sparsepool.tensor import SparseTensor, features_of

__all__ = [
    "PSAMask",
    "SigmoidFocalLoss",
    "SoftmaxFocalLoss",
    "SyncBatchNorm",
    "sigmoid_focal_loss",
    "softmax_focal_loss",
]


# Not a _BatchNorm, so that torch's convert_sync_batchnorm leaves it alone, as it does mmcv's.
class SyncBatchNorm(SparseModule, _NormBase):
    """Batch norm across `group`. "default" weights the ranks equally, and "N" by the length of their input.

    As in mmcv, `weight` starts uniform on [0, 1). Unlike there, an empty rank has no weight in either mode,
    every rank keeps the same running variance, and the gradient is exact when the ranks are uneven.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        group: Any = None,
        stats_mode: str = "default",
    ) -> None:
        num_features, eps = check_integer("num_features", num_features, 1), check_number("eps", eps, 0)
        momentum = None if momentum is None else check_number("momentum", momentum, 0, 1)
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.group = group
        self.stats_mode = check_choice("stats_mode", stats_mode, ("default", "N"))

    @property
    def group_size(self) -> int:
        return dist.get_world_size(self.group) if dist.is_available() and dist.is_initialized() else 1

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.affine:
            nn.init.uniform_(self.weight)

    def forward(self, input: Tensor | SparseTensor) -> Any:
        norm = norm_of(self)
        if norm.training and self.group_size != 1:
            length = features_of("input", input).shape[:1].numel()
            norm = Norm(*norm[:8], group_name(self.group), length if self.stats_mode == "N" else 1)  # type: ignore[call-arg]
        return apply_norm(input, norm)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, stats_mode={self.stats_mode!r}"


def softmax_focal_loss(
    input: Tensor | SparseTensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Our softmax focal loss, except that the mean divides by all rows, ignored ones included."""
    if check_choice("reduction", reduction, REDUCTIONS) != "mean":
        return functional.softmax_focal_loss(input, target, gamma, alpha, weight, reduction)
    return functional.softmax_focal_loss(input, target, gamma, alpha, weight, "sum") / max(target.numel(), 1)


def sigmoid_focal_loss(
    input: Tensor | SparseTensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Each class against the rest, for logits `[N, C]` and labels `[N]`. The mean divides by N.

    A label that is no class, such as C, is background. `weight` scales a row by its label's entry, and
    background by 1.
    """
    logits, reduction = features_of("input", input), check_choice("reduction", reduction, REDUCTIONS)
    if logits.ndim != 2:
        raise ValueError(f"input is {list(logits.shape)}; expected [N, C].")
    _check_labels(logits, target, weight)
    is_class = target[:, None] == torch.arange(logits.shape[1], device=target.device)
    loss = functional.sigmoid_focal_loss(logits, is_class.to(logits.dtype), alpha, gamma)
    if weight is not None:
        loss = loss * (is_class * weight).sum(1, keepdim=True).where(is_class.any(1, keepdim=True), 1)
    return loss if reduction == "none" else loss.sum() / (max(len(loss), 1) if reduction == "mean" else 1)


class _FocalLoss(SparseModule):
    weight: Tensor | None

    def __init__(
        self, gamma: float, alpha: float, weight: Tensor | None = None, reduction: str = "mean"
    ) -> None:
        super().__init__()
        self.gamma, self.alpha, self.reduction = gamma, alpha, reduction
        self.register_buffer("weight", None if weight is None else check_floats("weight", weight))

    def extra_repr(self) -> str:
        return f"gamma={self.gamma}, alpha={self.alpha}, reduction={self.reduction!r}"


class SoftmaxFocalLoss(_FocalLoss):
    """`softmax_focal_loss` as a module."""

    def forward(self, input: Tensor | SparseTensor, target: Tensor) -> Tensor:
        return softmax_focal_loss(input, target, self.gamma, self.alpha, self.weight, self.reduction)


class SigmoidFocalLoss(_FocalLoss):
    """`sigmoid_focal_loss` as a module."""

    def forward(self, input: Tensor | SparseTensor, target: Tensor) -> Tensor:
        return sigmoid_focal_loss(input, target, self.gamma, self.alpha, self.weight, self.reduction)


class PSAMask(nn.Module):
    """Our PSA mask. As in mmcv, `mask_size` must be set by the first call."""

    def __init__(self, psa_type: str, mask_size: int | Sequence[int] | None = None) -> None:
        super().__init__()
        self.psa_type = check_choice("psa_type", psa_type, ("collect", "distribute"))
        self.mask_size: Any = mask_size

    def forward(self, input: Tensor) -> Tensor:
        return functional.psa_mask(input, self.psa_type, self.mask_size)

    def extra_repr(self) -> str:
        return f"psa_type={self.psa_type!r}, mask_size={self.mask_size}"

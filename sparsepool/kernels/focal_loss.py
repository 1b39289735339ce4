"""The focal losses: their kernels, and their portable twins, which autograd differentiates."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsepool.kernels.backends import kernels_on
from sparsepool.kernels.precision import widened

REDUCTIONS = {"none": 0, "sum": 1, "mean": 2}
_TALLY_SIZE = 3 * (1 + 4096)  # See Losses in csrc/interface/focal_loss.h.


def _losses(logits: Tensor, shape: tuple[int, ...], reduction: str) -> tuple[Tensor, int, Tensor]:
    out = logits.new_empty(shape if reduction == "none" else (), dtype=torch.float32)
    return out, REDUCTIONS[reduction], out.new_empty(_TALLY_SIZE)


def softmax_forward(
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    gamma: float,
    alpha: float,
    reduction: str,
    ignore_index: int,
    for_backward: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The loss, its tally, and four numbers a row for `softmax_backward`."""
    rows, classes = logits.shape
    loss, _, tally = losses = _losses(logits, (rows,), reduction)
    saved = tally.new_empty(rows, 4) if for_backward else None
    fields = labels, ignore_index, weight, gamma, alpha, losses, saved
    kernels_on(logits).softmax_focal_loss(logits, logits.dtype, rows, classes, *fields)
    return loss, tally, saved


def labels_past_last(tally: Tensor) -> bool:
    return tally[1].item() > 0


def softmax_backward(grad: Tensor, logits: Tensor, tally: Tensor, saved: Tensor, reduction: str) -> Tensor:
    out = torch.empty_like(logits)
    loss_grad = grad.contiguous(), REDUCTIONS[reduction], tally
    kernels_on(logits).softmax_focal_loss_grad(logits, logits.dtype, *logits.shape, saved, loss_grad, out)
    return out


def sigmoid_forward(
    logits: Tensor, targets: Tensor, alpha: float, gamma: float, reduction: str
) -> tuple[Tensor, Tensor]:
    loss, _, tally = losses = _losses(logits, logits.shape, reduction)
    kernels_on(logits).sigmoid_focal_loss(logits, logits.dtype, logits.numel(), targets, gamma, alpha, losses)
    return loss, tally


def sigmoid_backward(
    grad: Tensor, logits: Tensor, targets: Tensor, tally: Tensor, alpha: float, gamma: float, reduction: str
) -> Tensor:
    out = torch.empty_like(logits)
    loss_grad = grad.contiguous(), REDUCTIONS[reduction], tally
    kernels_on(logits).sigmoid_focal_loss_grad(
        logits, logits.dtype, logits.numel(), targets, gamma, alpha, loss_grad, out
    )
    return out


def _focus(miss: Tensor, gamma: float) -> Tensor:
    # At 0 the power's slope is infinite for a gamma under 1.
    return miss.clamp_min(torch.finfo(miss.dtype).tiny) ** gamma


def _reduce(losses: Tensor, count: Tensor | int, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() / count if reduction == "mean" else losses.sum()


def portable_softmax(
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    gamma: float,
    alpha: float,
    reduction: str,
    ignore_index: int,
) -> Tensor:
    counted = (labels >= 0) & (labels != ignore_index)
    index = labels.clamp(0, logits.shape[1] - 1)
    logits = widened(logits).where(counted[:, None], 0)
    log_p = logits.log_softmax(1).gather(1, index[:, None]).squeeze(1)
    factor = torch.full_like(log_p, alpha) if weight is None else alpha * weight.to(log_p.dtype)[index]
    factor = factor.where(labels == index, torch.nan).where(counted, 0)
    losses = factor * _focus(-log_p.expm1(), gamma) * -log_p
    return _reduce(losses, counted.sum().clamp_min(1), reduction)


def portable_sigmoid(logits: Tensor, targets: Tensor, alpha: float, gamma: float, reduction: str) -> Tensor:
    logits = widened(logits)
    targets = targets.to(logits.dtype)
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    miss = logits.sigmoid() * (1 - targets) + (-logits).sigmoid() * targets
    factor = alpha * targets + (1 - alpha) * (1 - targets) if alpha >= 0 else 1
    return _reduce(factor * _focus(miss, gamma) * entropy, max(logits.numel(), 1), reduction)

"""The Lovász-softmax loss of Berman, Rannen Triki and Blaschko (2018), a smooth stand-in for 1 - mIoU."""

import torch
from torch import Tensor

from sparsepool.checks import INT64, check_device, check_integer, check_tensor
from sparsepool.tensor import SparseTensor, features_of


def lovasz_softmax_loss(logits: Tensor | SparseTensor, target: Tensor, ignore_index: int = -100) -> Tensor:
    """The Lovász extension of each class's 1 - IoU, averaged over the classes in `target`.

    Args:
        logits: `[N, C]`.
        target: integer `[N]`. A negative label, or `ignore_index`, gives no loss and no gradient.
            Nothing is read from the device, so a label past the last class makes the loss NaN.

    Returns:
        The loss in float32, or in float64 if the logits are. It is 0 if all rows are ignored.
    """
    logits = features_of("logits", logits)
    _check(logits, target)
    ignore_index = check_integer("ignore_index", ignore_index, INT64[0], INT64[-1])
    labels = target.long()
    counted = (labels >= 0) & (labels != ignore_index)
    truth = (labels == torch.arange(logits.shape[1], device=labels.device)[:, None]) & counted  # [C, N]
    wide = torch.promote_types(logits.dtype, torch.float32)
    probabilities = logits.where(counted[:, None], 0).softmax(1, dtype=wide).T
    # With no error, ignored rows sort last, where they change no other row's weight.
    errors = torch.where(truth, 1 - probabilities, probabilities * counted).contiguous()

    present = truth.any(1)
    losses = (errors * _weights(errors.detach(), truth)).sum(1)
    loss = (losses * present).sum() / present.sum().clamp(min=1)
    return loss.masked_fill((counted & (labels >= logits.shape[1])).any(), torch.nan)


def _weights(errors: Tensor, truth: Tensor) -> Tensor:
    """By how much each mistake raises its class's 1 - IoU, when made after all greater ones."""
    order = errors.argsort(dim=1, descending=True, stable=True)
    inside = truth.gather(1, order)
    # Integers add up the same in any order.
    size, missed = truth.sum(1, keepdim=True), inside.cumsum(1)
    made = torch.arange(1, errors.shape[1] + 1, device=errors.device)
    intersection, union = (size - missed).to(errors.dtype), (size + made - missed).to(errors.dtype)
    # In closed form: the difference of two successive IoUs is lost to rounding among a million rows.
    rises = torch.where(inside, 1, intersection / (union - 1).clamp(min=1)) / union
    return torch.zeros_like(errors).scatter(1, order, rises)


def _check(logits: Tensor, target: Tensor) -> None:
    if logits.ndim != 2 or logits.shape[1] == 0:
        raise ValueError(f"logits has shape {list(logits.shape)}; expected [N, C] with C at least 1.")
    if check_tensor("target", target).shape != logits.shape[:1]:
        raise ValueError(
            f"target has shape {list(target.shape)}; expected [{len(logits)}], one for each row of logits."
        )
    if target.is_floating_point() or target.is_complex():
        raise TypeError(f"target is {target.dtype}; expected integer class labels.")
    check_device("target", target, "logits", logits)

"""The focal losses: their kernels, and their twins, which autograd differentiates."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsepool.kernels.backends import kernels_on, serves
from sparsepool.kernels.operators import operator
from sparsepool.kernels.padding import refuse_padded
from sparsepool.kernels.precision import sum_type, widened


class Focus(NamedTuple):
    gamma: float
    alpha: float
    reduction: str


class Loss(NamedTuple):
    """A twin gives the loss alone."""

    out: Tensor
    tally: Tensor | None  # What the sum was multiplied by, and the number of labels past the last class.
    saved: Tensor | None  # The bits of a FocalRow for each row, for the gradient of the softmax loss.


def _room(logits: Tensor, shape: tuple[int, ...], focus: Focus, keeps_rows: bool) -> Loss:
    out = logits.new_empty(shape if focus.reduction == "none" else (), dtype=sum_type(logits))
    if not serves(logits):
        return Loss(out, None, None)
    return Loss(out, out.new_empty(2), out.new_empty((*shape, 4), dtype=torch.int32) if keeps_rows else None)


def _losses(logits: Tensor, out: Tensor, focus: Focus) -> dict:
    refuse_padded(logits.shape, "it computes a loss over the rows")
    tally = out.new_empty(3 * (1 + kernels_on(logits).kMaxLossPartials))
    return {"out": out, "reduction": focus.reduction, "tally": tally}


def _loss_grad(grad: Tensor, tally: Tensor, focus: Focus) -> dict:
    return {"grad": grad.contiguous(), "reduction": focus.reduction, "tally": tally}


def _focused(miss: Tensor, gamma: float) -> Tensor:
    # At 0 the power's slope is infinite for a gamma under 1.
    return miss.clamp_min(torch.finfo(miss.dtype).tiny) ** gamma


def _reduced(losses: Tensor, count: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses.contiguous()
    return losses.sum() / count.clamp(min=1) if reduction == "mean" else losses.sum()


def softmax_in_torch(
    logits: Tensor, labels: Tensor, weight: Tensor | None, focus: Focus, ignore_index: int
) -> Tensor:
    counted = (labels >= 0) & (labels != ignore_index)
    index = labels.clamp(0, logits.shape[1] - 1)
    logits = widened(logits).where(counted[:, None], 0)
    log_p = logits.log_softmax(1).gather(1, index[:, None]).squeeze(1)
    factor = focus.alpha * (torch.ones_like(log_p) if weight is None else weight.to(log_p.dtype)[index])
    factor = factor.where(labels == index, torch.nan).where(counted, 0)
    losses = factor * _focused(-log_p.expm1(), focus.gamma) * -log_p
    return _reduced(losses, counted.sum(), focus.reduction)


def _check_labels(labels: Tensor, classes: int, ignore_index: int) -> None:
    rows = ((labels >= classes) & (labels != ignore_index)).nonzero()
    if len(rows):
        row = int(rows[0])
        raise ValueError(
            f"target has the label {int(labels[row])} at row {row}; expected one below {classes}, the number "
            f"of classes. To skip a row, give it a negative label or ignore_index ({ignore_index})."
        )


@operator(fake=lambda labels, *_: labels.new_empty(labels.shape), standard=lambda labels, *_: labels)
def checked_labels(labels: Tensor, classes: int, ignore_index: int) -> Tensor:
    """A copy, for the twin. In ONNX a label past the last class makes the loss NaN."""
    _check_labels(labels, classes, ignore_index)
    return labels.clone(memory_format=torch.contiguous_format)


def _softmax_twin(
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    focus: Focus,
    ignore_index: int,
    check: bool,
    _: bool,
) -> Loss:
    if check:
        _check_labels(labels, logits.shape[1], ignore_index)
    return Loss(softmax_in_torch(logits, labels, weight, focus, ignore_index), None, None)


@operator(
    fake=lambda logits, labels, weight, focus, *flags: _room(logits, logits.shape[:1], focus, flags[-1]),
    twin=_softmax_twin,
    standard=lambda *args: Loss(softmax_in_torch(*args[:5]), None, None),
)
def softmax_focal_loss(
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    focus: Focus,
    ignore_index: int,
    check: bool,
    for_backward: bool,
) -> Loss:
    rows, classes = logits.shape
    out, _, saved = _room(logits, (rows,), focus, for_backward)
    losses = _losses(logits, out, focus)
    kernels_on(logits).softmax_focal_loss(
        logits=logits.contiguous(),
        dtype=logits.dtype,
        rows=rows,
        classes=classes,
        labels=labels.contiguous(),
        ignore_index=ignore_index,
        weight=None if weight is None else weight.float().contiguous(),
        gamma=focus.gamma,
        alpha=focus.alpha,
        losses=losses,
        saved=None if saved is None else saved.view(torch.float32),
    )
    if check and losses["tally"][1].item() > 0:
        _check_labels(labels, classes, ignore_index)
    return Loss(out, losses["tally"][:2], saved)


def _room_for_grad(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape)


@operator(fake=_room_for_grad)
def softmax_focal_loss_grad(
    logits: Tensor, grad: Tensor, tally: Tensor, saved: Tensor, focus: Focus
) -> Tensor:
    out = _room_for_grad(logits)
    kernels_on(logits).softmax_focal_loss_grad(
        logits=logits.contiguous(),
        dtype=logits.dtype,
        rows=logits.shape[0],
        classes=logits.shape[1],
        saved=saved.view(torch.float32),
        from_=_loss_grad(grad, tally, focus),
        logits_grad=out,
    )
    return out


def sigmoid_in_torch(logits: Tensor, targets: Tensor, focus: Focus) -> Tensor:
    logits = widened(logits)
    targets, alpha = targets.to(logits.dtype), focus.alpha
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    miss = logits.sigmoid() * (1 - targets) + (-logits).sigmoid() * targets
    factor = alpha * targets + (1 - alpha) * (1 - targets) if alpha >= 0 else 1
    count = logits.new_full((), logits.numel())
    return _reduced(factor * _focused(miss, focus.gamma) * entropy, count, focus.reduction)


def _sigmoid_fields(logits: Tensor, targets: Tensor, focus: Focus) -> dict:
    return {
        "logits": logits.contiguous(),
        "dtype": logits.dtype,
        "items": logits.numel(),
        "targets": targets.contiguous(),
        "gamma": focus.gamma,
        "alpha": focus.alpha,
    }


@operator(
    fake=lambda logits, targets, focus: _room(logits, logits.shape, focus, False),
    twin=lambda *args: Loss(sigmoid_in_torch(*args), None, None),
)
def sigmoid_focal_loss(logits: Tensor, targets: Tensor, focus: Focus) -> Loss:
    out = _room(logits, logits.shape, focus, False).out
    losses = _losses(logits, out, focus)
    kernels_on(logits).sigmoid_focal_loss(**_sigmoid_fields(logits, targets, focus), losses=losses)
    return Loss(out, losses["tally"][:2], None)


@operator(fake=_room_for_grad)
def sigmoid_focal_loss_grad(
    logits: Tensor, grad: Tensor, targets: Tensor, tally: Tensor, focus: Focus
) -> Tensor:
    out, fields = _room_for_grad(logits), _sigmoid_fields(logits, targets, focus)
    kernels_on(logits).sigmoid_focal_loss_grad(
        **fields, from_=_loss_grad(grad, tally, focus), logits_grad=out
    )
    return out

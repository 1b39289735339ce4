"""The focal loss over a softmax, for segmentation, and over sigmoids, for detection."""

from typing import Any

import torch
from torch import Tensor

from sparsepool.checks import (
    INT64,
    check_channels,
    check_choice,
    check_device,
    check_floats,
    check_integer,
    check_number,
    check_tensor,
)
from sparsepool.functional.graph import differentiable_gradient
from sparsepool.kernels import focal_loss as kernels
from sparsepool.kernels.backends import serves
from sparsepool.kernels.eager import eager
from sparsepool.tensor import SparseTensor, features_of

# Far beyond any use. From about 1e9, float32's rounding of a probability near 1 overflows the power.
_MAX_GAMMA = 1e6


@eager
def softmax_focal_loss(
    logits: Tensor | SparseTensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    *,
    check: bool = True,
) -> Tensor:
    """`-alpha * weight[t] * (1 - p[t]) ** gamma * log(p[t])` for each row, where p is its softmax.

    Args:
        logits: `[N, C]`, or `[N, C, *]` with a row at each position.
        target: integer `[N]` or `[N, *]`. A negative label, or `ignore_index`, gives no loss and no gradient.
        weight: `[C]`, a factor for each class.
        reduction: "none", "sum" or "mean". The mean is over the rows not ignored, and 0 if there are none.
        check: whether to wait for the device and raise a `ValueError` for a label past the last class.
            Without it, such a label makes the loss NaN.

    Returns:
        The loss in float32, or in float64 if the logits are.
    """
    logits = features_of("logits", logits)
    _check_labels(logits, target, weight)
    options = check_softmax_options(gamma, alpha, reduction, ignore_index)
    rows, labels = logits, target.long()
    if logits.ndim > 2:
        rows, labels = logits.movedim(1, -1).flatten(0, -2), labels.flatten()

    if serves(rows) and (weight is None or not weight.requires_grad):
        weight = None if weight is None else weight.float().contiguous()
        loss, tally = _SoftmaxFocalLoss.apply(rows.contiguous(), labels.contiguous(), weight, options)
        check = check and kernels.labels_past_last(tally)
    else:
        loss = kernels.portable_softmax(rows, labels, weight, *options)
    if check:
        _refuse_labels_past_last(labels, rows.shape[1], options[-1])
    return loss.view(target.shape) if logits.ndim > 2 and reduction == "none" else loss


@eager
def sigmoid_focal_loss(
    inputs: Tensor | SparseTensor,
    targets: Tensor,
    alpha: float = 0.25,
    gamma: float = 2.0,
    reduction: str = "none",
) -> Tensor:
    """Binary cross entropy times `(1 - p_t) ** gamma` for each logit, with torchvision's arguments.

    Args:
        inputs: logits of any shape.
        targets: the same shape, from 0 to 1.
        alpha: the weight of a target of 1, while one of 0 has `1 - alpha`. -1 weights nothing.
        reduction: "none", "sum" or "mean". The mean of no logits is 0.

    Returns:
        The loss in float32, or in float64 if the inputs are.
    """
    inputs = features_of("inputs", inputs)
    _check_target("targets", targets, inputs.shape, "inputs", inputs)
    options = check_sigmoid_options(alpha, gamma, reduction)
    if not serves(inputs) or targets.requires_grad:
        return kernels.portable_sigmoid(inputs, targets, *options)
    targets = targets if serves(targets) else targets.float()
    return _SigmoidFocalLoss.apply(inputs.contiguous(), targets.contiguous(), options)


def check_softmax_options(
    gamma: Any, alpha: Any, reduction: Any, ignore_index: Any
) -> tuple[float, float, str, int]:
    return (
        check_number("gamma", gamma, 0, _MAX_GAMMA),
        check_number("alpha", alpha, 0),
        check_choice("reduction", reduction, kernels.REDUCTIONS),
        check_integer("ignore_index", ignore_index, INT64[0], INT64[-1]),
    )


def check_sigmoid_options(alpha: Any, gamma: Any, reduction: Any) -> tuple[float, float, str]:
    alpha = check_number("alpha", alpha)
    if alpha != -1 and not 0 <= alpha <= 1:
        raise ValueError(f"alpha is {alpha}; expected a number from 0 to 1, or -1 for no weighting.")
    return (
        alpha,
        check_number("gamma", gamma, 0, _MAX_GAMMA),
        check_choice("reduction", reduction, kernels.REDUCTIONS),
    )


def _check_target(name: str, target: Any, shape: tuple[int, ...], owner: str, logits: Tensor) -> None:
    if check_tensor(name, target).shape != shape:
        raise ValueError(
            f"{name} has shape {list(target.shape)}; expected {list(shape)}, "
            f"to match {owner} of shape {list(logits.shape)}."
        )
    if target.is_complex():
        raise TypeError(f"{name} is {target.dtype}; expected real numbers.")
    check_device(name, target, owner, logits)


def _check_labels(logits: Tensor, target: Any, weight: Any) -> None:
    shape = logits.shape
    if len(shape) < 2 or shape[1] == 0:
        raise ValueError(f"logits has shape {list(shape)}; expected [N, C] or [N, C, *] with C at least 1.")
    check_channels("logits", shape[1])
    _check_target("target", target, (shape[0], *shape[2:]), "logits", logits)
    if target.is_floating_point():
        raise TypeError(f"target is {target.dtype}; expected integer class labels.")
    if weight is not None:
        _check_target("weight", check_floats("weight", weight), (shape[1],), "logits", logits)


def _refuse_labels_past_last(labels: Tensor, classes: int, ignore_index: int) -> None:
    rows = ((labels >= classes) & (labels != ignore_index)).nonzero()
    if len(rows):
        row = int(rows[0])
        raise ValueError(
            f"target has the label {int(labels[row])} at row {row}; expected one below {classes}, the number "
            f"of classes. To skip a row, give it a negative label or ignore_index ({ignore_index})."
        )


class _SoftmaxFocalLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        labels: Tensor,
        weight: Tensor | None,
        options: tuple[float, float, str, int],
    ) -> tuple[Tensor, Tensor]:
        loss, tally, saved = kernels.softmax_forward(
            logits, labels, weight, *options, ctx.needs_input_grad[0]
        )
        ctx.options = options
        ctx.save_for_backward(logits, labels, weight, tally, saved)
        ctx.mark_non_differentiable(tally)
        ctx.set_materialize_grads(False)  # Or backward would fill a gradient for the tally.
        return loss, tally

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        logits, labels, weight, tally, saved = ctx.saved_tensors
        if grad is not None and torch.is_grad_enabled():
            grad = differentiable_gradient(
                kernels.portable_softmax, grad, logits, labels, weight, *ctx.options
            )
        elif grad is not None:
            grad = kernels.softmax_backward(grad, logits, tally, saved, ctx.options[2])
        return grad, None, None, None


class _SigmoidFocalLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, options: tuple[float, float, str]) -> Tensor:
        loss, tally = kernels.sigmoid_forward(logits, targets, *options)
        ctx.options = options
        ctx.save_for_backward(logits, targets, tally)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, targets, tally = ctx.saved_tensors
        if torch.is_grad_enabled():
            grad = differentiable_gradient(kernels.portable_sigmoid, grad, logits, targets, *ctx.options)
        else:
            grad = kernels.sigmoid_backward(grad, logits, targets, tally, *ctx.options)
        return grad, None, None

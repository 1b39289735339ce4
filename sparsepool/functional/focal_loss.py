"""The focal loss over a softmax, for segmentation, and over sigmoids, for detection."""

from collections.abc import Sequence
from typing import Any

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
from sparsepool.functional.derivatives import by_recomputing, derivative, is_differentiated, keeps_records
from sparsepool.kernels import focal_loss as ops
from sparsepool.kernels.backends import KERNEL_DTYPES
from sparsepool.kernels.focal_loss import Focus
from sparsepool.kernels.tracing import differ
from sparsepool.tensor import SparseTensor, features_of

# Far beyond any use. From about 1e9, float32's rounding of a probability near 1 overflows the power.
_MAX_GAMMA = 1e6
REDUCTIONS = ("none", "sum", "mean")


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
    gamma, alpha, reduction, ignore_index = check_softmax_options(gamma, alpha, reduction, ignore_index)
    focus = Focus(gamma, alpha, reduction)
    rows, labels = logits, target.long()
    if logits.ndim > 2:
        rows, labels = logits.movedim(1, -1).flatten(0, -2), labels.flatten()

    if weight is not None and weight.requires_grad:
        labels = ops.checked_labels(labels, rows.shape[1], ignore_index) if check else labels
        loss = ops.softmax_in_torch(rows, labels, weight, focus, ignore_index)
    else:
        loss = ops.softmax_focal_loss(
            rows, labels, weight, focus, ignore_index, bool(check), keeps_records(rows)
        ).out
    return loss.view(target.shape) if logits.ndim > 2 and reduction == "none" else loss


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
    alpha, gamma, reduction = check_sigmoid_options(alpha, gamma, reduction)
    focus = Focus(gamma, alpha, reduction)
    if targets.requires_grad:
        return ops.sigmoid_in_torch(inputs, targets, focus)
    if inputs.dtype in KERNEL_DTYPES and targets.dtype not in KERNEL_DTYPES:
        targets = targets.float()
    return ops.sigmoid_focal_loss(inputs, targets, focus).out


def check_softmax_options(
    gamma: Any, alpha: Any, reduction: Any, ignore_index: Any
) -> tuple[float, float, str, int]:
    return (
        check_number("gamma", gamma, 0, _MAX_GAMMA),
        check_number("alpha", alpha, 0),
        check_choice("reduction", reduction, REDUCTIONS),
        check_integer("ignore_index", ignore_index, INT64[0], INT64[-1]),
    )


def check_sigmoid_options(alpha: Any, gamma: Any, reduction: Any) -> tuple[float, float, str]:
    alpha = check_number("alpha", alpha)
    if alpha != -1 and not 0 <= alpha <= 1:
        raise ValueError(f"alpha is {alpha}; expected a number from 0 to 1, or -1 for no weighting.")
    return (
        alpha,
        check_number("gamma", gamma, 0, _MAX_GAMMA),
        check_choice("reduction", reduction, REDUCTIONS),
    )


def _check_target(name: str, target: Any, shape: tuple[int, ...], owner: str, logits: Tensor) -> None:
    if differ(check_tensor(name, target).shape, shape):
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


@derivative(ops.softmax_focal_loss, keep=lambda result, *args: (result.tally, result.saved, *args[:5]))
def _(
    grad: Tensor,
    needs: Sequence[bool],
    tally: Tensor | None,
    saved: Tensor | None,
    logits: Tensor,
    *others: Any,
) -> Sequence[Tensor | None]:
    if tally is None or saved is None or is_differentiated():
        return by_recomputing(lambda rows: ops.softmax_in_torch(rows, *others), grad, needs, logits)
    return (ops.softmax_focal_loss_grad(logits, grad, tally, saved, others[2]),)


@derivative(ops.sigmoid_focal_loss, keep=lambda result, *args: (result.tally, *args))
def _(
    grad: Tensor, needs: Sequence[bool], tally: Tensor | None, logits: Tensor, targets: Tensor, focus: Focus
) -> Sequence[Tensor | None]:
    if tally is None or is_differentiated():
        return by_recomputing(lambda x: ops.sigmoid_in_torch(x, targets, focus), grad, needs, logits)
    return (ops.sigmoid_focal_loss_grad(logits, grad, targets, tally, focus),)

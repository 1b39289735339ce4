"""What our autograd nodes share: little host time, little memory, and second derivatives."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

Backward = Callable[[Any, Tensor], tuple]

_keeps_graph = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", None)


def graph_is_retained(ctx: Any) -> bool:
    """Whether a node, which has read its saved tensors, may be run again. If not, it deletes its attributes.

    They outlive backward, and would keep the tables for as long as the user keeps the loss.
    """
    if _keeps_graph:
        return _keeps_graph()
    # Older versions of torch tell it only by freeing the saved tensors.
    ctx.maybe_clear_saved_tensors()
    try:
        return ctx._raw_saved_tensors is not None
    except RuntimeError:
        return False


def differentiable_once(backward: Backward) -> Backward:
    """Torch's `once_differentiable`, whose work is needed only while a graph of the gradients is made."""
    guarded = once_differentiable(backward)

    @functools.wraps(backward)
    def call(ctx: Any, grad: Tensor) -> tuple:
        return guarded(ctx, grad) if torch.is_grad_enabled() else backward(ctx, grad)

    return call


def direct_apply(node: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`node.apply` without its search of the arguments for those of torch.func, which we do not support."""
    direct = super(torch.autograd.Function, node).apply  # type: ignore[misc]
    return lambda *args: node.apply(*args) if torch._C._are_functorch_transforms_active() else direct(*args)


def differentiable_gradient(twin: Callable[..., Tensor], grad: Tensor, x: Tensor, *others: object) -> Tensor:
    """For a backward pass under `create_graph`: the gradient by `x` through a kernel's portable twin."""
    return torch.autograd.grad(twin(x, *others), x, grad, create_graph=True)[0]

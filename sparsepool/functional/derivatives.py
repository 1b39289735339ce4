"""Gives an operator its gradients, as torch's compilers want them and in a quicker node for plain calls."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsepool.kernels.internals import direct_apply
from sparsepool.kernels.operators import Operator
from sparsepool.kernels.tracing import tracing, transforming

# Of the first result's gradient, which inputs need one, and what was kept. It gives one for each such input.
Gradients = Callable[..., Sequence[Tensor | None]]

_SAVED = object()


def _take_tensors(value: Any, tensors: list[Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors.append(value)
        return _SAVED
    return value._make([_take_tensors(part, tensors) for part in value]) if hasattr(value, "_make") else value


def _put_tensors(value: Any, tensors: Iterator[Tensor]) -> Any:
    if value is _SAVED:
        return next(tensors)
    return value._make([_put_tensors(part, tensors) for part in value]) if hasattr(value, "_make") else value


def derivative(
    op: Operator,
    *,
    keep: Callable[..., tuple],
    inputs: Callable[..., tuple] = lambda first, *_: (first,),
    prepare: Callable[..., None] | None = None,
) -> Callable[[Gradients], Gradients]:
    """Decorates the gradients of `op`'s first result. If they call operators, every order follows.

    Args:
        keep: from the result and the arguments, what the gradients need. Its tensors are saved, also those
            in named tuples.
        inputs: from the arguments, those that take gradients. They must be the first of the schema.
        prepare: gets the autograd node and the arguments. If it is given, the gradients get the `node` too.
    """

    def decorate(gradients: Gradients) -> Gradients:
        def save(ctx: Any, args: Sequence, result: Any, results: Any) -> None:
            tensors: list[Tensor] = []
            ctx.kept = [_take_tensors(value, tensors) for value in keep(result, *args)]
            ctx.save_for_backward(*tensors)
            if prepare is not None:
                prepare(ctx, *args)
            if isinstance(results, tuple):
                ctx.mark_non_differentiable(*(part for part in results[1:] if part is not None))
                ctx.set_materialize_grads(False)

        def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple:
            tensors, needs = iter(ctx.saved_tensors), ctx.needs_input_grad
            kept = [_put_tensors(value, tensors) for value in ctx.kept]
            node = {} if prepare is None else {"node": ctx}
            found = () if grad is None else gradients(grad, needs, *kept, **node)
            return (*found, *[None] * (len(needs) - len(found)))

        def forward(ctx: Any, *operands: Any) -> Any:
            result = op.run(*operands[-1])
            save(ctx, operands[-1], result, result)
            return result

        def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
            save(ctx, op.arguments_of(inputs), op.result_of(output), output)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        apply = direct_apply(type(op.name.title().replace("_", ""), (torch.autograd.Function,), methods))

        def recorded(*args: Any) -> Any:
            operands = inputs(*args)
            if not needs_gradient(*operands):
                return op.run(*args)
            result = apply(*operands, args)
            return result if isinstance(result, Tensor) else op.result_type._make(result)

        op.recorded = recorded
        op.register_autograd(backward, setup_context)
        return gradients

    return decorate


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def keeps_records(*tensors: Tensor | None) -> bool:
    """Whether an operator must note what its gradient reads. A traced program may be asked for one later."""
    return needs_gradient(*tensors) or tracing()


def is_differentiated() -> bool:
    """In a backward pass: whether the gradients will have derivatives of their own."""
    return torch.is_grad_enabled() or transforming()


def by_recomputing(
    function: Callable[..., Tensor], grad: Tensor, needs: Sequence[bool], *inputs: Tensor | None
) -> list[Tensor | None]:
    """The gradients of `function(*inputs)`, which autograd works out and can differentiate again."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views tell the inputs apart, though one may be another or come from it.
        views = [
            (x.view_as(x) if x.requires_grad else x.detach().requires_grad_())
            if need and x is not None
            else x
            for x, need in zip(inputs, needs, strict=False)
        ]
        wanted = [x for x, need in zip(views, needs, strict=False) if need and x is not None]
        found = iter(torch.autograd.grad(function(*views), wanted, grad, create_graph=create_graph))
    return [next(found) if need else None for need in needs[: len(inputs)]]

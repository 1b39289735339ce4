"""Calling a model, and differentiating it, in the way that a rehearsal and a capture both need."""

from collections.abc import Iterator, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparsepool.functional.batch_norm import batch_norm
from sparsepool.graphs.trees import Tree, put_together, take_apart
from sparsepool.kernels.padding import padding, refuse
from sparsepool.rules.sites import Sites


class _Calls(TorchFunctionMode):
    """Gives torch's batch norm over rows to our kernels, which can tell padding from real rows."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Torch may refuse a single row, but not in the plain run that a rehearsal is compared with.
        if func is nn.functional.batch_norm and args[0].ndim == 2 and (len(args[0]) > 1 or not padding()):
            func = batch_norm
        elif func is Tensor.register_hook:
            refuse("it puts a hook on a tensor, which a replay would not call")
        return func(*args, **(kwargs or {}))


def _members(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, dict | tuple | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _members(each)
    elif hasattr(value, "_parts"):
        yield value.features


def call_with(model: nn.Module, layout: Any, tensors: Sequence[Tensor], sites: Sequence[Sites]) -> Tree:
    """The model's result. Autocast keeps no cast weights, for a replay must make them again."""
    kind = tensors[0].device.type
    owners: list[Any] = []
    arguments = args, kwargs = put_together(layout, tensors, sites, owners)
    dtype, enabled, before = (
        torch.get_autocast_dtype(kind),
        torch.is_autocast_enabled(kind),
        [*_members(arguments)],
    )
    with torch.autocast(kind, dtype, enabled, cache_enabled=False), _Calls():
        result = take_apart(model(*args, **kwargs), owners)
    if len(after := [*_members(arguments)]) != len(before) or not all(map(is_, before, after)):
        refuse("it writes to an argument, of which it has only a copy", "Return new tensors, lists and dicts")
    return result


def gradients(
    outputs: Sequence[Tensor], leaves: Sequence[Tensor], grads: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    try:
        with torch.autocast(outputs[0].device.type, enabled=False):
            return torch.autograd.grad(outputs, leaves, grads, allow_unused=True)
    except RuntimeError as error:
        from torch.utils.checkpoint import CheckpointError  # On torch 2.4 this loads sympy.

        if not isinstance(error, CheckpointError):
            raise
        refuse(
            "a checkpoint computes otherwise in backward, as torch's batch norm would",
            "Use sparsepool's BatchNorm",
        )


def leaves_behind(output: Tensor, leaves: dict[int, Tensor]) -> set[int]:
    """The keys of the leaves that `output` has a gradient for."""
    keys, seen, found = {id(leaf): key for key, leaf in leaves.items()}, set(), set()
    nodes: list[Any] = [torch.autograd.graph.get_gradient_edge(output).node]
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        nodes += [following for following, _ in node.next_functions]
        if hasattr(node, "variable"):
            if id(node.variable) not in keys:
                refuse(
                    f"it reads a tensor {list(node.variable.shape)} that needs a gradient and is not its own",
                    "Make that a parameter or an argument",
                )
            found.add(keys[id(node.variable)])
    return found

"""One run of a model on padded rows, as it is first rehearsed and then captured."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparsepool.functional.batch_norm import batch_norm
from sparsepool.graphs.levels import Level, Levels
from sparsepool.graphs.padded_sites import PaddedSites
from sparsepool.graphs.row_check import RowCheck
from sparsepool.graphs.trees import Tree, put_together, take_apart
from sparsepool.kernels.internals import writes_to
from sparsepool.kernels.padding import padding, refuse
from sparsepool.rules.sites import Sites


class Buffer(NamedTuple):
    """A tensor that a graph reads or writes."""

    tensor: Tensor
    level: Level | None = None  # If one of its axes holds padded rows,
    axis: int = 0  # this one.

    def real(self) -> Tensor:
        return self.tensor if self.level is None else self.tensor.narrow(self.axis, 0, self.level.rows)

    def load(self, values: Tensor) -> None:
        self.real().copy_(values.detach())
        if self.level is not None:
            self.tensor.narrow(self.axis, self.level.rows, self.level.capacity - self.level.rows).zero_()


class Place(NamedTuple):
    """Padded sites in a result."""

    level: Level
    has_edges: bool
    batch_size: int


class OurNorms(TorchFunctionMode):
    """Gives torch's batch norm over rows to our kernels, which can tell padding from real rows."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Torch may refuse a single row, but not in the plain run that a rehearsal is compared with.
        if func is nn.functional.batch_norm and args[0].ndim == 2 and (len(args[0]) > 1 or not padding()):
            func = batch_norm
        return func(*args, **(kwargs or {}))


def call_with(model: nn.Module, layout: Any, tensors: Sequence[Tensor], sites: Sequence[Sites]) -> Tree:
    """The model's result. Autocast keeps no cast weights, for a replay must make them again."""
    kind = tensors[0].device.type
    owners: list[Any] = []
    args, kwargs = put_together(layout, tensors, sites, owners)
    dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    with torch.autocast(kind, dtype, enabled, cache_enabled=False), OurNorms():
        result = model(*args, **kwargs)
        return take_apart(result, owners)


def gradients(
    outputs: Sequence[Tensor], leaves: Sequence[Tensor], grads: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    with torch.autocast(outputs[0].device.type, enabled=False):
        return torch.autograd.grad(outputs, leaves, grads, allow_unused=True)


class Run:
    """It holds the buffers that the run reads and writes. The levels must be filled with the call's sites.

    Args:
        state: leaves that the model holds for the time of the run.
        perform: calls a function, or captures what it does.
    """

    def __init__(
        self,
        model: nn.Module,
        call: Tree,
        levels: Levels,
        state: Sequence[Tensor],
        perform: Callable[[Callable[[], Any]], Any],
    ) -> None:
        self.inputs = [
            _buffer_for(tensor, home, levels) for tensor, home in zip(call.tensors, call.homes, strict=True)
        ]
        learns = torch.is_grad_enabled()
        leaves = [
            buffer.tensor.detach().requires_grad_(learns and tensor.requires_grad)
            for buffer, tensor in zip(self.inputs, call.tensors, strict=True)
        ]
        check = RowCheck(levels, leaves[0].device)

        def forward() -> Tree:
            with check:
                sites = [
                    PaddedSites(levels, level, given.batch_size)
                    for level, given in zip(levels.inputs, call.sites, strict=True)
                ]
                # A leaf cannot be written to, and the error that says so would not help.
                tensors = [leaf.clone() if leaf.requires_grad else leaf for leaf in leaves]
                before = [*map(writes_to, tensors)]
                result = call_with(model, call.layout, tensors, sites)
            if before != [*map(writes_to, tensors)] or check.saw_edits():
                refuse("it writes to an argument or to coordinates, of which it has only a copy")
            return result

        result = perform(forward)
        self.layout, self.log = result.layout, [*check.log, ("its result", result.layout)]
        self.outputs = [_buffer_of(tensor.detach(), levels) for tensor in result.tensors]
        self.places = [
            Place(sites.level, sites.has_edges, sites.batch_size) if isinstance(sites, PaddedSites) else sites
            for sites in result.sites
        ]

        # The places of the outputs that have a gradient, and their buffers for it.
        self.output_grads = {
            place: buffer._replace(tensor=torch.zeros_like(buffer.tensor))
            for place, buffer in enumerate(self.outputs)
            if learns and result.tensors[place].requires_grad
        }
        # By the place among the call's tensors and then the state's.
        self.grads: dict[int, Tensor] = {}
        if self.output_grads:
            outputs = [result.tensors[place] for place in self.output_grads]
            wanted = {place: leaf for place, leaf in enumerate([*leaves, *state]) if leaf.requires_grad}
            _check_leaves(outputs, list(wanted.values()))

            def backward() -> Sequence[Tensor | None]:
                with check, check.unchecked():
                    return gradients(
                        outputs, list(wanted.values()), [each.tensor for each in self.output_grads.values()]
                    )

            found = zip(wanted, perform(backward), strict=True)
            self.grads = {place: grad for place, grad in found if grad is not None}


def _buffer_for(tensor: Tensor, home: int | None, levels: Levels) -> Buffer:
    level = None if home is None else levels.inputs[home]
    buffer = Buffer(
        tensor.new_empty(tensor.shape if level is None else (level.capacity, *tensor.shape[1:])), level
    )
    buffer.load(tensor)
    return buffer


def _buffer_of(tensor: Tensor, levels: Levels) -> Buffer:
    for axis, size in enumerate(tensor.shape):
        if size in levels.by_capacity:
            return Buffer(tensor, levels.by_capacity[size], axis)
    return Buffer(tensor)


def _check_leaves(outputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> None:
    known, seen = set(map(id, leaves)), set()
    nodes: list[Any] = [torch.autograd.graph.get_gradient_edge(output).node for output in outputs]
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable") and id(node.variable) not in known:
            refuse(
                f"it reads a tensor {list(node.variable.shape)} that needs a gradient and is not its own",
                "Make that a parameter or an argument",
            )
        nodes += [following for following, _ in node.next_functions]

"""One run of a model on padded rows, as it is first rehearsed and then captured."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sparsepool.graphs.buffers import Buffer
from sparsepool.graphs.calling import call_with, gradients, leaves_behind
from sparsepool.graphs.levels import Level, Levels
from sparsepool.graphs.padded_sites import PaddedSites
from sparsepool.graphs.row_check import RowCheck
from sparsepool.graphs.trees import Tree
from sparsepool.kernels.internals import writes_to
from sparsepool.kernels.padding import refuse


class Place(NamedTuple):
    """Padded sites in a result."""

    level: Level
    has_edges: bool
    batch_size: int


class Run:
    """It holds the buffers that a forward and a backward pass read and write, and is filled in by them.

    A gradient's key is its tensor's place among the call's tensors and then the state's.
    """

    def __init__(self, call: Tree, levels: Levels) -> None:
        """The levels must hold the call's sites."""
        self._levels, self._check = levels, RowCheck(levels, call.tensors[0].device)
        self.inputs = [
            Buffer.for_argument(tensor, None if home is None else levels.inputs[home])
            for tensor, home in zip(call.tensors, call.homes, strict=True)
        ]
        self.output_grads: dict[int, Buffer] = {}  # By the places of the outputs that have a gradient.
        self.grads: dict[int, Buffer] = {}

    def forward(self, model: nn.Module, call: Tree, state: Sequence[Tensor]) -> None:
        """`state` has the leaves that the model holds for the time of the run."""
        check, learns = self._check, torch.is_grad_enabled()
        leaves = [
            buffer.tensor.detach().requires_grad_(learns and tensor.requires_grad)
            for buffer, tensor in zip(self.inputs, call.tensors, strict=True)
        ]
        with check.watching():
            sites = [
                PaddedSites(self._levels, level, given.batch_size)
                for level, given in zip(self._levels.inputs, call.sites, strict=True)
            ]
            # A leaf cannot be written to, and the error that says so would not help.
            tensors = [leaf.clone() if leaf.requires_grad else leaf for leaf in leaves]
            before = [*map(writes_to, tensors)]
            result = call_with(model, call.layout, tensors, sites)
        if before != [*map(writes_to, tensors)] or check.saw_edits():
            refuse("it writes to an argument or to coordinates, of which it has only a copy")
        check.end_forward()

        self.layout, self.log, self.reads_shape = (
            result.layout,
            [*check.log, ("its result", result.layout)],
            check.reads_shape,
        )
        self.outputs = [Buffer.of_result(tensor.detach(), self._levels) for tensor in result.tensors]
        self.places = [
            Place(each.level, each.has_edges, each.batch_size) if isinstance(each, PaddedSites) else each
            for each in result.sites
        ]
        self._leaves = {key: leaf for key, leaf in enumerate([*leaves, *state]) if leaf.requires_grad}
        self._roots = {
            place: each for place, each in enumerate(result.tensors) if learns and each.requires_grad
        }
        self.keys_behind = {place: leaves_behind(root, self._leaves) for place, root in self._roots.items()}

    def expect_gradients(self) -> bool:
        """Make the buffers that `backward` reads, outside any capture. Returns whether there are any."""
        for place in self._roots:
            self.output_grads[place] = self.outputs[place]._replace(
                tensor=torch.zeros_like(self.outputs[place].tensor)
            )
        return bool(self.output_grads)

    def backward(self) -> None:
        roots, self._roots = list(self._roots.values()), {}
        with self._check.watching():
            found = gradients(
                roots, list(self._leaves.values()), [each.tensor for each in self.output_grads.values()]
            )
        for key, grad in zip(self._leaves, found, strict=True):
            if grad is not None:
                self.grads[key] = Buffer(grad, self.inputs[key].level if key < len(self.inputs) else None)

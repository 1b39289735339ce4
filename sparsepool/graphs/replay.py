"""The graphs of a model for one kind of call, and the autograd node that replays the backward one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparsepool.graphs.cuda import CudaGraphs
from sparsepool.graphs.rehearsal import Rehearsal, rehearse, sample_of
from sparsepool.graphs.run import Place, Run
from sparsepool.graphs.state import State
from sparsepool.graphs.trees import Tree, put_together
from sparsepool.kernels.internals import copies_of, writes_to
from sparsepool.kernels.padding import NotReplayableError, refuse
from sparsepool.rules.sites import Sites

_MORE_CELLS = 64  # So a rehearsal's grid differs from the real one down to the sixth level.


def _room_for(rows: int) -> int:
    return rows * 5 // 4 + 256


class Replay:
    """It is rehearsed when it is made, and captured when it is first run.

    It is rehearsed on a larger grid. If the model does the same there, one graph serves every shape.
    """

    def __init__(self, model: nn.Module, state: State, call: Tree, graphs: CudaGraphs) -> None:
        self.state, self._model, self._graphs = state, model, graphs
        self._shapes = _shapes_of(call)
        try:
            rehearsal, self._takes_any_shape = self._rehearse(call, _MORE_CELLS), True
        except (ValueError, RuntimeError, AssertionError) as error:  # It may insist on its grid.
            if isinstance(error, NotReplayableError) or not any(self._shapes):
                raise
            rehearsal, self._takes_any_shape = self._rehearse(call, 0), False
        self.levels, self._log, self._rehearsed_shapes, self._changes_state = rehearsal
        self._run: Run | None = None
        self._replays: list[Callable[[], None]] = []

    def _rehearse(self, call: Tree, more_cells: int) -> Rehearsal:
        sample = sample_of(call, more_cells)
        with self._graphs.rehearsing():
            return rehearse(self._model, self.state, sample)

    @property
    def is_captured(self) -> bool:
        return self._run is not None

    def takes_shapes_of(self, call: Tree) -> bool:
        return self._takes_any_shape or self._shapes == _shapes_of(call)

    def release(self) -> None:
        self._run, self._replays = None, []

    def enlarge(self, call: Tree) -> None:
        self.release()
        self.levels.enlarge(call.sites, _room_for)

    def capture(self, call: Tree) -> None:
        replays = []

        def perform(work: Callable[[], Any]) -> Any:
            result, replay = self._graphs.capture(work)
            replays.append(replay)
            return result

        with self.state.substituted(self.state.aliases) as leaves:
            run = Run(self._model, call, self.levels, leaves, perform)
        if self._takes_any_shape and any(self._shapes) and not self._proves_any_shape(run):
            self._log, self._shapes, self._takes_any_shape = (
                self._rehearse(call, 0).log,
                _shapes_of(call),
                False,
            )
        for ours, rehearsed in zip(run.log, self._log, strict=False):
            if ours != rehearsed:
                refuse(
                    f"{ours[0]} changes with the number of rows, as with `len(x.features)`, or by itself",
                    "Take means with ActivePooling, or do it outside the graphed module",
                )
        self._run, self._replays = run, replays

    def _proves_any_shape(self, run: Run) -> bool:
        pairs = zip(self.levels.all, self._rehearsed_shapes, strict=True)
        return run.log == self._log and all(shape is None or shape != level.shape for level, shape in pairs)

    def try_forward(self, call: Tree) -> bool:
        """Replay, if the graph is still right for the model and the sites fit.

        The GPU starts before the host has checked that. A graph that changes no state runs meanwhile too.
        """
        try:
            counts = self.levels.start_filling(call.sites)
        except ValueError:  # It may be about a layer that the model no longer has.
            return False
        if counts is None:
            return False
        read_counts = self._graphs.read_later(counts)
        if not self._changes_state:
            self.forward(call)
        if (
            self.state.has_hooks()
            or not self.state.holds()
            or not self.levels.fit(read_counts())
            or self.levels.are_small()
        ):
            return False
        if self._changes_state:
            self.forward(call)
        return True

    def forward(self, call: Tree) -> None:
        """The levels must hold the call's sites."""
        assert self._run is not None
        for buffer, tensor in zip(self._run.inputs, call.tensors, strict=True):
            buffer.load(tensor)
        self._replays[0]()

    def result(self, call: Tree) -> tuple[Any, "Backward | None"]:
        """A copy of what `forward` has computed."""
        run = self._run
        assert run is not None
        outputs, backward = [buffer.real().clone() for buffer in run.outputs], None
        if run.output_grads:
            backward = Backward(run, self._replays[1], self.state, self._graphs)
            leaves = call.tensors + self.state.tensors
            attached = _Replayed.apply(
                backward,
                [outputs[place] for place in run.output_grads],
                *[leaves[place] for place in run.grads],
            )
            for place, output in zip(run.output_grads, attached, strict=True):
                outputs[place] = output
        return put_together(
            run.layout, outputs, self._sites_of(run.places, call), list(call.owners)
        ), backward

    def _sites_of(self, places: Sequence[Place | Sites], call: Tree) -> list[Sites]:
        known: dict[Any, Sites] = dict(zip(self.levels.inputs, call.sites, strict=True))
        sites = []
        for place in places:
            if isinstance(place, Sites):  # Made of no row, as those of a global pool are.
                sites.append(place.on(place.coords.clone()))
                continue
            if place.level not in known:
                known[place.level] = place.level.copied_sites(place.batch_size)
            sites.append(known[place.level] if place.has_edges else known[place.level].unbounded())
        return sites


def _shapes_of(call: Tree) -> list[Any]:
    return [sites.spatial_shape for sites in call.sites]


class Backward:
    """A replayed forward pass whose activations wait in the graphs' memory. No replay may come first."""

    def __init__(self, run: Run, replay: Callable[[], None], state: State, graphs: CudaGraphs) -> None:
        self._held: tuple | None = run, replay, graphs
        self._weights = [tensor for tensor in state.tensors if tensor.requires_grad]
        self._writes = [*map(writes_to, self._weights)]

    @property
    def is_due(self) -> bool:
        return self._held is not None

    def __call__(self, output_grads: Sequence[Tensor]) -> list[Tensor]:
        if self._held is None or torch.is_grad_enabled():
            raise RuntimeError(
                "a graphed module takes one backward pass for each call, without create_graph, since the "
                "pass overwrites what it reads. Add the losses first, or call the model itself."
            )
        if self._writes != [*map(writes_to, self._weights)]:
            raise RuntimeError("a parameter was changed in place between a graphed forward and its backward.")
        (run, replay, graphs), self._held = self._held, None
        graphs.follow_last_call()
        for buffer, grad in zip(run.output_grads.values(), output_grads, strict=True):
            buffer.load(grad)
        replay()
        grads = [
            run.inputs[place]._replace(tensor=grad).real() if place < len(run.inputs) else grad
            for place, grad in run.grads.items()
        ]
        return copies_of(grads)  # Or `.grad` would be the graph's own memory, and could not accumulate.


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Backward, outputs: list[Tensor], *leaves: Tensor) -> tuple:
        ctx.pass_back = backward
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple:
        return None, None, *ctx.pass_back(grads)

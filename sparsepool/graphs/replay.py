"""The graphs of a model for one kind of call."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from sparsepool.graphs.backward import Backward
from sparsepool.graphs.cuda import CudaGraphs
from sparsepool.graphs.rehearsal import rehearse, sample_of
from sparsepool.graphs.run import Place, Run
from sparsepool.graphs.state import State
from sparsepool.graphs.trees import Tree, put_together
from sparsepool.kernels.padding import refuse
from sparsepool.rules.sites import Sites


def _room_for(rows: int) -> int:
    return rows * 5 // 4 + 256


def _shapes_of(call: Tree) -> list[Any]:
    return [sites.spatial_shape for sites in call.sites]


class Replay:
    """It is rehearsed when it is made, and captured when it is first run."""

    def __init__(self, model: nn.Module, state: State, call: Tree, graphs: CudaGraphs) -> None:
        self.state, self._model, self._graphs = state, model, graphs
        sample = sample_of(call)
        with graphs.rehearsing():
            self.levels, self._log, is_written, reads_shape = rehearse(model, state, sample)
        self._shapes = _shapes_of(call) if reads_shape else None
        self._changes_state = any(is_written) or any(module.training for module in model.modules())
        self._only_read = [
            tensor for tensor, written in zip(state.tensors, is_written, strict=True) if not written
        ]
        self._run: Run | None = None
        self._replays: list[Callable[[], None]] = []

    @property
    def is_captured(self) -> bool:
        return self._run is not None

    def takes_shapes_of(self, call: Tree) -> bool:
        """The layers need no grid's shape once the sites are found. Other code may."""
        return self._shapes is None or self._shapes == _shapes_of(call)

    def release(self) -> None:
        self._run, self._replays = None, []

    def enlarge(self, call: Tree) -> None:
        self.release()
        self.levels.enlarge(call.sites, _room_for)

    def capture(self, call: Tree) -> None:
        run = Run(call, self.levels)
        with self.state.substituted(self.state.aliases) as leaves:
            replays = [self._graphs.capture(lambda: run.forward(self._model, call, leaves))]
            replays += [self._graphs.capture(run.backward)] if run.expect_gradients() else []
        for ours, rehearsed in zip(run.log, self._log, strict=False):
            if ours != rehearsed:
                refuse(
                    f"{ours[0]} changes with the number of rows, as with `len(x.features)`, or by itself",
                    "Take means with ActivePooling, or do it outside the graphed module",
                )
        self._run, self._replays = run, replays
        self._shapes = _shapes_of(call) if run.reads_shape else self._shapes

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
        if self.state.has_hooks() or not self.state.holds():
            return False
        if not self.levels.fit(read_counts()) or self.levels.are_small():
            return False
        if self._changes_state:
            self.forward(call)
        return True

    def forward(self, call: Tree) -> None:
        """The levels must hold the call's sites."""
        assert self._run is not None
        for buffer, tensor in zip(self._run.inputs, call.tensors, strict=True):
            buffer.load_argument(tensor)
        self._replays[0]()

    def result(self, call: Tree) -> tuple[Any, Backward | None]:
        """A copy of what `forward` has computed."""
        run = self._run
        assert run is not None
        outputs, backward = [buffer.real().clone() for buffer in run.outputs], None
        if run.grads:
            backward = Backward(run, self._replays[1], self._graphs, self._only_read)
            backward.attach(outputs, call.tensors + self.state.tensors)
        sites = self._sites_of(run.places, call)
        return put_together(run.layout, outputs, sites, list(call.owners)), backward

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

"""Chooses for each call between a graph that is there, a new capture and the model itself."""

import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sparsepool.graphs.backward import Backward
from sparsepool.graphs.cuda import CudaGraphs
from sparsepool.graphs.replay import Replay
from sparsepool.graphs.state import State
from sparsepool.graphs.trees import Tree, take_apart
from sparsepool.kernels.backends import serves, switches
from sparsepool.kernels.conv import allows_tf32
from sparsepool.kernels.internals import has_saving_hooks
from sparsepool.kernels.padding import padding
from sparsepool.kernels.tracing import tracing

# What captures graphs on each kind of device.
GRAPHS: dict[str, Any] = {"cuda": CudaGraphs}

_MOST_REPLAYS = 8
_PATIENCE = 20  # calls in a row that gain nothing, before a warning


class _UnsuitedError(Exception):
    """Says why the model itself must take this call."""


class Replayer:
    def __init__(self, model: nn.Module, *, warns: bool = True) -> None:
        self.model, self._lock, self._misses, self._warns = model, threading.Lock(), 0, warns
        self.growths = 0  # How often levels have got new room.
        self._replays: list[tuple[Hashable, Replay]] = []  # The last used first.
        self._graphs: dict[torch.device, CudaGraphs] = {}
        self._backward: Callable[[], Backward | None] = lambda: None
        self._without_rows: set[tuple[Hashable, int]] = set()

    def __call__(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        device = _device_of(self.model, args, kwargs)
        graphs = GRAPHS.get(device.type)
        if (
            graphs is None
            or tracing()
            or padding()
            or graphs.are_in_use()
            or not self._lock.acquire(blocking=False)
        ):
            return self.model(*args, **kwargs)
        try:
            return self._replayed(take_apart((args, kwargs)))
        except _UnsuitedError as reason:
            self._miss(f"called the model itself, because {reason}")
        finally:
            self._lock.release()
        return self.model(*args, **kwargs)

    def _miss(self, what: str) -> None:
        self._misses += 1
        if self._warns and self._misses == _PATIENCE:
            warnings.warn(
                f"sparsepool.graphed has gained nothing in {_PATIENCE} calls. The last {what}.", stacklevel=2
            )

    def _replayed(self, call: Tree) -> Any:
        _check(call)
        if (backward := self._backward()) is not None and backward.is_due:
            raise _UnsuitedError("an earlier result still awaits its backward pass; delete or detach that")
        device = call.tensors[0].device
        if device not in self._graphs:
            self._graphs[device] = GRAPHS[device.type](device)
        self._graphs[device].follow_last_call()
        self._find_rows(call)
        kind = _kind_of(call)
        likely = [replay for known, replay in self._replays if known == kind and replay.takes_shapes_of(call)]
        if likely and likely[0].is_captured and likely[0].try_forward(call):
            replay, self._misses = likely[0], 0
        else:
            with _outside_inference_mode():
                replay = next((each for each in likely if each.state.holds()), None) or self._new(kind, call)
                self._prepare(replay, call)
            replay.forward(call)
        self._without_rows.update(
            (call.layout, place) for place, home in enumerate(call.homes) if home is None
        )
        self._replays.sort(key=lambda entry: entry[1] is not replay)
        result, backward = replay.result(call)
        self._backward = (lambda: None) if backward is None else weakref.ref(backward)
        return result

    def _new(self, kind: Hashable, call: Tree) -> Replay:
        _check_hooks(state := State(self.model, call.tensors[0].device))
        replay = Replay(self.model, state, call, self._graphs[call.tensors[0].device])
        self._replays = [(kind, replay), *self._replays[: _MOST_REPLAYS - 1]]
        return replay

    def _prepare(self, replay: Replay, call: Tree) -> None:
        """Fill its levels, and see that it has graphs with room for them."""
        _check_hooks(replay.state)
        if not replay.levels.fill(call.sites):
            if replay.is_captured:  # The pool that they share goes only with its last graph.
                for _, each in self._replays:
                    each.release()
            replay.enlarge(call)
            self.growths += 1
        if replay.levels.are_small():
            raise _UnsuitedError("a level has under two sites")
        if replay.is_captured:
            self._misses = 0
        else:
            self._miss("was captured anew: an attribute, or an argument's value or size, keeps changing")
            replay.capture(call)

    def _find_rows(self, call: Tree) -> None:
        """A plain tensor lies on the sites that it has as many rows as, unless an earlier call's had not."""
        counts = [sites.coords.shape[0] for sites in call.sites]
        for place, tensor in enumerate(call.tensors):
            may_lie = call.homes[place] is None and tensor.ndim and tensor.shape[0] in counts
            if may_lie and (call.layout, place) not in self._without_rows:
                if counts.count(tensor.shape[0]) > 1:
                    raise _UnsuitedError("a tensor has as many rows as two lists of sites")
                call.homes[place] = counts.index(tensor.shape[0])


def _device_of(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> torch.device:
    """Known before the arguments are taken apart, for on the CPU any arguments will do."""
    for value in (*args, *kwargs.values()):
        if isinstance(features := getattr(value, "features", None), Tensor):
            return features.device
    return next((weight.device for weight in model.parameters()), torch.device("cpu"))


@contextmanager
def _outside_inference_mode() -> Iterator[None]:
    """For making what outlives this call."""
    learns = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(learns):
        yield


def _check(call: Tree) -> None:
    if not call.sites:
        raise TypeError(
            "a graphed module needs a sparse tensor among its arguments. Build it outside, and graph the "
            "part of the model that takes it."
        )
    if torch.is_grad_enabled() and (torch.is_anomaly_enabled() or has_saving_hooks()):
        raise _UnsuitedError("anomaly detection or a checkpoint around it must see each operator")
    device = call.sites[0].coords.device
    if any(tensor.device != device for tensor in call.tensors + [sites.coords for sites in call.sites]):
        raise _UnsuitedError("its arguments lie on several devices")
    if not all(
        serves(tensor) for tensor, home in zip(call.tensors, call.homes, strict=True) if home is not None
    ):
        raise _UnsuitedError("no kernels serve the features' type on this device")
    if any(sites.may_repeat or sites.coords.shape[0] < 2 for sites in call.sites):
        raise _UnsuitedError("rows share a site, or there are under two")


def _check_hooks(state: State) -> None:
    if state.has_hooks():
        raise _UnsuitedError("a module has a hook, which a replay would not call")


def _kind_of(call: Tree) -> Hashable:
    """All that a graph fixes, but for the model's state and the grids' shapes."""
    device, learns = call.tensors[0].device, torch.is_grad_enabled()
    tensors = [
        (home, tensor.dtype, tensor.shape[home is not None :], learns and tensor.requires_grad)
        for tensor, home in zip(call.tensors, call.homes, strict=True)
    ]
    sites = [(each.dims, each.batch_size, each.spatial_shape is None) for each in call.sites]
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    return call.layout, *tensors, *sites, device, learns, autocast, allows_tf32(), *vars(switches).values()

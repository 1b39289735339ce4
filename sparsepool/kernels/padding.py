"""Rows that are padding, as the operators learn of them while `sparsepool.graphed` records a model.

There every list of sites has a capacity that no other size has, so a tensor's count of rows tells which list
it lies on. That also serves a norm which is handed bare features.
"""

from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from sparsepool.kernels.internals import DispatchMode, dispatch_modes, mode_at

Shape = TypeVar("Shape")


class Onlooker(DispatchMode):
    """A dispatch mode that is no tracer: it sees torch's operators, while our kernels run as they always do.

    Torch hands a thread's modes on to the threads that run its backward pass.
    """


class Rehearsing(Onlooker):
    """Kernels plan for one multiprocessor, so that padding changes the order of no sum."""


class Padding(Onlooker):
    reads_shape = False  # Whether the model has asked for a grid's shape, which then must not change.
    is_forward: bool
    branch: Any  # See graphs/branch.py.

    def count_of(self, rows: int) -> Tensor | None:
        """int32 `[1]` on the device: how many of so many rows are real. None if they are not padded."""
        raise NotImplementedError

    def sites_at(self, coords: Tensor, spatial_shape: tuple[int, ...] | None, batch_size: int) -> Any:
        """The sites that padded coordinates were taken from."""
        raise NotImplementedError


def only_onlookers() -> bool:
    return all(isinstance(mode_at(place), Onlooker) for place in range(dispatch_modes()))


def is_rehearsing() -> bool:
    return any(isinstance(mode_at(place), Rehearsing) for place in range(dispatch_modes()))


def padding() -> Any:
    """This thread's `Padding`, or None."""
    modes = map(mode_at, range(dispatch_modes()))
    return next((mode for mode in modes if isinstance(mode, Padding)), None)


def branch() -> Any:
    """For a backward pass of its own graph. In forward, tables could take the memory that its work frees."""
    return mode.branch if dispatch_modes() and (mode := padding()) and not mode.is_forward else None


def count_of(rows: int) -> Tensor | None:
    return mode.count_of(rows) if dispatch_modes() and (mode := padding()) else None


def shown(shape: Shape) -> Shape:
    """A grid's shape, on its way to a user's code."""
    if not torch.compiler.is_dynamo_compiling() and dispatch_modes() and (mode := padding()):
        mode.reads_shape = True
    return shape


def refuse(fault: str, advice: str = "Do that outside the graphed module") -> NoReturn:
    raise RuntimeError(f"sparsepool.graphed cannot replay this model: {fault}. {advice}.")


def refuse_padded(shape: tuple[int, ...], fault: str) -> None:
    """For a kernel that would take padding for real rows."""
    if dispatch_modes() and any(count_of(size) is not None for size in shape):
        refuse(fault)

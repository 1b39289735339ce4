"""Noticing writes to coordinates that a user has been handed."""

import numpy as np
import torch
from torch import Tensor

from sparsepool.kernels.internals import assert_in_graph, writes_to


class Edits:
    """Counts the times that one tensor was found changed.

    Torch counts its own writes. On the CPU NumPy may write too, so there a copy is kept to compare with.
    """

    __slots__ = ("_copy", "_count", "_writes")

    def __init__(self, coords: Tensor) -> None:
        self._count, self._writes = 0, writes_to(coords)
        self._copy: np.ndarray | None = None

    def hand_out(self, coords: Tensor) -> None:
        if self._copy is None and coords.is_cpu:
            self.count(coords)
            self._copy = coords.numpy().copy()

    def count(self, coords: Tensor) -> int:
        if self._copy is not None:
            if not np.array_equal(self._copy, coords.numpy()):
                self._count, self._copy = self._count + 1, coords.numpy().copy()
        elif self._writes != writes_to(coords):
            self._count, self._writes = self._count + 1, writes_to(coords)
        return self._count


class TracedEdits:
    """A traced program cannot follow a write, so it refuses one that it has been warned of by `hand_out`."""

    _FAULT = "coords were edited in place in a traced program; build a new SparseTensor from the new ones."

    def __init__(self) -> None:
        self._before: Tensor | int | None = None

    def hand_out(self, coords: Tensor) -> None:
        if self._before is None:
            # The compiler shows no count of writes, so there the program compares the values as it runs.
            uncounted = torch.compiler.is_dynamo_compiling() or coords.is_inference()
            self._before = coords.clone() if uncounted else writes_to(coords)

    def count(self, coords: Tensor) -> int:
        if isinstance(self._before, Tensor):
            assert_in_graph((coords == self._before).all(), self._FAULT)
        elif self._before is not None and self._before != writes_to(coords):
            raise RuntimeError(self._FAULT)
        return 0

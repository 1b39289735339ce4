"""The tensors that a graph reads and writes."""

from typing import NamedTuple

from torch import Tensor

from sparsepool.graphs.levels import Level, Levels


class Buffer(NamedTuple):
    tensor: Tensor
    level: Level | None = None  # If one of its axes holds padded rows,
    axis: int = 0  # this one.

    @staticmethod
    def for_argument(tensor: Tensor, level: Level | None) -> "Buffer":
        buffer = Buffer(
            tensor.new_empty(tensor.shape if level is None else (level.capacity, *tensor.shape[1:])), level
        )
        buffer.load_argument(tensor)
        return buffer

    @staticmethod
    def of_result(tensor: Tensor, levels: Levels) -> "Buffer":
        for axis, size in enumerate(tensor.shape):
            if size in levels.by_capacity:
                return Buffer(tensor, levels.by_capacity[size], axis)
        return Buffer(tensor)

    def real(self) -> Tensor:
        return self.tensor if self.level is None else self.tensor.narrow(self.axis, 0, self.level.rows)

    def load_argument(self, values: Tensor) -> None:
        """The padding repeats the first row, so a model can do with it whatever it does with the others."""
        self.real().copy_(values := values.detach())
        if self.level is not None:
            self.tensor[self.level.rows :] = values[0]

    def load_gradient(self, values: Tensor | None) -> None:
        """The padding gets 0, so it adds nothing to any weight's gradient."""
        if values is None:
            self.tensor.zero_()
            return
        self.real().copy_(values)
        if self.level is not None:
            self.tensor.narrow(self.axis, self.level.rows, self.level.capacity - self.level.rows).zero_()

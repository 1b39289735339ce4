"""One row for each sample."""

import numpy as np
from torch import Tensor

from sparsepool.functional.active_pooling import active_pooling, check_mode
from sparsepool.nn.module import SparseModule
from sparsepool.tensor import SparseTensor


class ActivePooling(SparseModule):
    """The sum, mean or max over each sample's rows, as a plain `[B, C]` tensor. An empty sample gives 0.

    It takes a SparseTensor, or plain features and their table. See `functional.active_pooling`.
    """

    def __init__(self, mode: str = "mean") -> None:
        super().__init__()
        self.mode = check_mode(mode)

    def forward(self, x: SparseTensor | Tensor, table: Tensor | np.ndarray | None = None) -> Tensor:
        return active_pooling(x, table, self.mode)

    def extra_repr(self) -> str:
        return f"mode={self.mode!r}"

"""The base classes of MinkowskiEngine's layers and of its users' networks."""

from abc import ABC, abstractmethod
from typing import Any

from torch import nn

from sparsepool.kernels.internals import call_quickly


class MinkowskiModuleBase(nn.Module):
    __call__ = call_quickly


class MinkowskiNetwork(nn.Module, ABC):
    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = D

    @abstractmethod
    def forward(self, x: Any) -> Any: ...

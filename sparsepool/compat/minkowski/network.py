"""The base classes of MinkowskiEngine's layers and of its users' networks."""

from abc import ABC, abstractmethod
from typing import Any

from torch import nn


class MinkowskiModuleBase(nn.Module):
    pass


class MinkowskiNetwork(nn.Module, ABC):
    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = D

    @abstractmethod
    def forward(self, x: Any) -> Any: ...

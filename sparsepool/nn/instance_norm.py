"""Instance norm over each sample's active rows."""

from typing import Any

import torch
from torch import Tensor, nn

from sparsepool.checks import check_dtype, check_integer, check_number
from sparsepool.functional.instance_norm import instance_norm
from sparsepool.nn.module import SparseModule
from sparsepool.tensor import SparseTensor


class InstanceNorm(SparseModule):
    """Gives each channel of each sample mean 0 and variance 1, in training and in evaluation alike."""

    weight: Tensor | None
    bias: Tensor | None

    def __init__(
        self,
        channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.channels, self.eps = check_integer("channels", channels, 1), check_number("eps", eps, 0)
        for name in "weight", "bias":
            values = torch.empty(self.channels, device=device, dtype=check_dtype(dtype))
            self.register_parameter(name, nn.Parameter(values) if affine else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None and self.bias is not None:
            nn.init.ones_(self.weight)
            nn.init.zeros_(self.bias)

    def forward(self, x: SparseTensor) -> SparseTensor:
        return instance_norm(x, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.channels}, eps={self.eps}, affine={self.weight is not None}"

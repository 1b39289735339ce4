"""The focal loss over a softmax."""

from torch import Tensor

from sparsepool.checks import check_floats
from sparsepool.functional.focal_loss import check_softmax_options, softmax_focal_loss
from sparsepool.nn.module import SparseModule
from sparsepool.tensor import SparseTensor


class FocalLoss(SparseModule):
    """`-alpha * weight[t] * (1 - p[t]) ** gamma * log(p[t])`. See `functional.softmax_focal_loss`."""

    weight: Tensor | None

    def __init__(
        self,
        gamma: float = 2.0,
        alpha: float = 0.25,
        weight: Tensor | None = None,
        reduction: str = "mean",
        ignore_index: int = -100,
        *,
        check: bool = True,
    ) -> None:
        super().__init__()
        options = check_softmax_options(gamma, alpha, reduction, ignore_index)
        self.gamma, self.alpha, self.reduction, self.ignore_index = options
        self.check = check
        self.register_buffer("weight", None if weight is None else check_floats("weight", weight))

    def forward(self, logits: SparseTensor | Tensor, target: Tensor) -> Tensor:
        options = self.gamma, self.alpha, self.weight, self.reduction, self.ignore_index
        return softmax_focal_loss(logits, target, *options, check=self.check)

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}={getattr(self, name)!r}" for name in ("gamma", "alpha", "reduction", "ignore_index")
        )

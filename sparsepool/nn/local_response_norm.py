"""Local response normalisation across channels."""

from sparsepool.checks import check_integer
from sparsepool.functional.local_response_norm import Input, check_options, local_response_norm
from sparsepool.nn.module import SparseModule


class LocalResponseNorm(SparseModule):
    """Damps each channel by the squares of the `size` around it. See `functional.local_response_norm`."""

    def __init__(
        self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0, *, dim: int = 1
    ) -> None:
        super().__init__()
        self.size, self.alpha, self.beta, self.k = check_options(size, alpha, beta, k)
        self.dim = check_integer("dim", dim)

    def forward(self, x: Input) -> Input:
        return local_response_norm(x, self.size, self.alpha, self.beta, self.k, self.dim)

    def extra_repr(self) -> str:
        return f"{self.size}, alpha={self.alpha}, beta={self.beta}, k={self.k}, dim={self.dim}"

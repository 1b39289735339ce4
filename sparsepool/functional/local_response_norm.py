"""Local response normalisation across channels."""

from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor

from sparsepool.checks import INT64, check_channels, check_integer, check_number
from sparsepool.functional.derivatives import by_recomputing, derivative, is_differentiated
from sparsepool.kernels import local_response_norm as ops
from sparsepool.kernels.backends import serves
from sparsepool.tensor import SparseTensor, features_of

Input = TypeVar("Input", Tensor, SparseTensor)


def local_response_norm(
    x: Input, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0, dim: int = 1
) -> Input:
    """`y[c] = x[c] * (k + alpha / size * sum(x[j] ** 2)) ** -beta` over a window of `size` channels.

    j runs from `c - (size - 1) // 2` to `c + size // 2`, cut at the ends. An even window thus has its extra
    channel above, as in Caffe2 and ONNX; torch has it below.

    Args:
        x: a sparse tensor, or a plain one of any shape. The result keeps its memory format.
        dim: the axis of the channels.
    """
    features = features_of("x", x)
    size, alpha, beta, k = check_options(size, alpha, beta, k)
    dim = check_integer("dim", dim)
    if not -features.ndim <= dim < features.ndim:
        raise ValueError(f"dim is {dim}; expected an axis of x, which has shape {list(features.shape)}.")
    if isinstance(x, SparseTensor) and dim not in (1, -1):
        raise ValueError(f"dim is {dim}; expected 1, the channels of a SparseTensor.")
    reach = max(check_channels("x", features.shape[dim]) - 1, 0)
    window = ops.ResponseWindow(min((size - 1) // 2, reach), min(size // 2, reach), k, alpha / size, beta)
    out = ops.local_response_norm(features, dim, window)
    return x.with_features(out) if isinstance(x, SparseTensor) else out


def check_options(size: Any, alpha: Any, beta: Any, k: Any) -> tuple[int, float, float, float]:
    return (
        check_integer("size", size, 1, INT64[-1]),
        check_number("alpha", alpha, 0),
        check_number("beta", beta),
        check_number("k", k, 0),
    )


@derivative(ops.local_response_norm, keep=lambda _, *args: args)
def _(
    grad: Tensor, needs: Sequence[bool], x: Tensor, dim: int, window: ops.ResponseWindow
) -> Sequence[Tensor | None]:
    if is_differentiated() or not serves(x):
        return by_recomputing(lambda values: ops.in_torch(values, dim, window), grad, needs, x)
    return (ops.local_response_norm_grad(x, grad, dim, window),)

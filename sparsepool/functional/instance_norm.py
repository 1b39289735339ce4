"""Normalising each channel over the active rows of each sample."""

from torch import Tensor

from sparsepool.checks import check_floats, check_number, check_vector
from sparsepool.kernels.active_pooling import pool_groups, spread_groups
from sparsepool.kernels.precision import widened
from sparsepool.tensor import SparseTensor, check_sparse


def instance_norm(
    x: SparseTensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> SparseTensor:
    """Torch's `instance_norm` over each sample's active rows. A sample of one row gives the bias."""
    check_sparse("x", x)
    features, eps = check_floats("x", x.features), check_number("eps", eps, 0)
    weight = check_vector("weight", weight, features.shape[1], features)
    bias = check_vector("bias", bias, features.shape[1], features)
    rows, samples = widened(features), x._sites.current().samples()
    centred = rows - spread_groups(pool_groups(rows, samples, "mean").out, samples)
    scale = (pool_groups(centred * centred, samples, "mean").out + eps).rsqrt()
    out = centred * spread_groups(scale if weight is None else scale * weight, samples)
    return x.with_features((out if bias is None else out + bias).to(features.dtype))

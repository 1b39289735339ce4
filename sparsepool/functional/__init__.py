"""The function behind each layer."""

from sparsepool.functional.active_pooling import active_pooling, broadcast
from sparsepool.functional.batch_norm import batch_norm
from sparsepool.functional.conv import conv, conv_transpose, inverse_conv, submanifold_conv
from sparsepool.functional.focal_loss import sigmoid_focal_loss, softmax_focal_loss
from sparsepool.functional.instance_norm import instance_norm
from sparsepool.functional.interpolation import interpolate
from sparsepool.functional.local_response_norm import local_response_norm
from sparsepool.functional.lovasz_softmax_loss import lovasz_softmax_loss
from sparsepool.functional.pooling import avg_pool, max_pool, sum_pool, unpool
from sparsepool.functional.psa_mask import psa_mask
from sparsepool.functional.selection import prune, union

__all__ = [
    "active_pooling",
    "avg_pool",
    "batch_norm",
    "broadcast",
    "conv",
    "conv_transpose",
    "instance_norm",
    "interpolate",
    "inverse_conv",
    "local_response_norm",
    "lovasz_softmax_loss",
    "max_pool",
    "prune",
    "psa_mask",
    "sigmoid_focal_loss",
    "softmax_focal_loss",
    "submanifold_conv",
    "sum_pool",
    "union",
    "unpool",
]

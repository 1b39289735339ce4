"""Layers: parameters, and little else."""

from sparsepool.nn.active_pooling import ActivePooling
from sparsepool.nn.batch_norm import BatchNorm, SyncBatchNorm
from sparsepool.nn.containers import ConvBlock, Sequential
from sparsepool.nn.conv import (
    Conv1d,
    Conv2d,
    Conv3d,
    Conv4d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    ConvTranspose4d,
    InverseConv1d,
    InverseConv2d,
    InverseConv3d,
    InverseConv4d,
    SubmanifoldConv1d,
    SubmanifoldConv2d,
    SubmanifoldConv3d,
    SubmanifoldConv4d,
)
from sparsepool.nn.focal_loss import FocalLoss
from sparsepool.nn.local_response_norm import LocalResponseNorm
from sparsepool.nn.module import SparseModule
from sparsepool.nn.psa_mask import PSAMask

__all__ = [
    "ActivePooling",
    "BatchNorm",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "Conv4d",
    "ConvBlock",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "ConvTranspose4d",
    "FocalLoss",
    "InverseConv1d",
    "InverseConv2d",
    "InverseConv3d",
    "InverseConv4d",
    "LocalResponseNorm",
    "PSAMask",
    "Sequential",
    "SparseModule",
    "SubmanifoldConv1d",
    "SubmanifoldConv2d",
    "SubmanifoldConv3d",
    "SubmanifoldConv4d",
    "SyncBatchNorm",
]

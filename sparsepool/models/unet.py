"""The residual U-Net that ScanNet papers report."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from sparsepool import nn
from sparsepool.checks import check_integer
from sparsepool.kernels.internals import quickly
from sparsepool.kernels.tracing import uses_sites
from sparsepool.tensor import SparseTensor, cat, check_sparse, on_sites

_STEM_WIDTH = 32


def _counts(name: str, values: Any) -> list[int]:
    if not np.iterable(values):
        raise TypeError(f"{name} is {values!r}; expected a sequence of integers.")
    return [check_integer(f"each of {name}", value, 1) for value in values]


def _block(conv: type, in_channels: int, out_channels: int, *sizes: int, relu: bool = True) -> nn.ConvBlock:
    norm = nn.BatchNorm(out_channels, eps=1e-3, momentum=0.01)
    return nn.ConvBlock(conv(in_channels, out_channels, *sizes, bias=False), norm, relu)


class _Residual(nn.SparseModule):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first = _block(nn.SubmanifoldConv3d, in_channels, out_channels, 3)
        self.second = _block(nn.SubmanifoldConv3d, out_channels, out_channels, 3)
        self.shortcut = None
        if in_channels != out_channels:
            self.shortcut = _block(nn.SubmanifoldConv3d, in_channels, out_channels, 1, relu=False)

    def forward(self, x: SparseTensor) -> SparseTensor:
        blocks: Any = self._modules  # Children are slow to read as attributes.
        y, shortcut = quickly(blocks["first"])(x), blocks.get("shortcut")
        return quickly(blocks["second"])(y, x if shortcut is None else quickly(shortcut)(x))


@uses_sites
def _without_edges(x: SparseTensor) -> SparseTensor:
    return on_sites(x.features, x._sites.current().unbounded())


def _stage(in_channels: int, out_channels: int, depth: int) -> nn.Sequential:
    return nn.Sequential(*(_Residual(out_channels if i else in_channels, out_channels) for i in range(depth)))


class UNet(nn.SparseModule):
    """Maps a 3D SparseTensor to one of logits on the same rows. The defaults are the usual 34 layers.

    The first half of `widths` and `depths` describes the levels on the way down, the second half those on
    the way up. Inside, the grid has no edges, so no site is lost to an odd `spatial_shape`.
    """

    def __init__(
        self,
        in_channels: int,
        classes: int,
        widths: Sequence[int] = (32, 64, 128, 256, 256, 128, 96, 96),
        depths: Sequence[int] = (2, 3, 4, 6, 2, 2, 2, 2),
        stem_kernel: int = 5,
    ) -> None:
        super().__init__()
        widths, depths = _counts("widths", widths), _counts("depths", depths)
        if len(widths) != len(depths) or len(widths) % 2 or not widths:
            raise ValueError(
                f"widths has {len(widths)} entries and depths {len(depths)}; expected two each a level."
            )
        levels = len(widths) // 2
        self.stem = _block(nn.SubmanifoldConv3d, in_channels, _STEM_WIDTH, stem_kernel)
        self.down, self.encoder, self.up, self.decoder = (torch.nn.ModuleList() for _ in range(4))
        channels, skips = _STEM_WIDTH, []
        for width, depth in zip(widths[:levels], depths[:levels], strict=True):
            skips.append(channels)
            self.down.append(_block(nn.Conv3d, channels, width, 2, 2))
            self.encoder.append(_stage(width, width, depth))
            channels = width
        for width, depth in zip(widths[levels:], depths[levels:], strict=True):
            self.up.append(_block(nn.InverseConv3d, channels, width, 2))
            self.decoder.append(_stage(width + skips.pop(), width, depth))
            channels = width
        self.head = torch.nn.Linear(channels, check_integer("classes", classes, 1))

    def forward(self, x: SparseTensor) -> SparseTensor:
        check_sparse("x", x)
        y, skips = self.stem(_without_edges(x)), []
        for down, encoder in zip(self.down, self.encoder, strict=True):
            skips.append(y)
            y = quickly(encoder)(quickly(down)(y))
        for up, decoder in zip(self.up, self.decoder, strict=True):
            y = cat([quickly(up)(y), skips.pop()])
            y = quickly(decoder)(y)
        return x.with_features(self.head(y.features))

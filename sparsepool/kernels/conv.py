"""Convolution and its gradients on contiguous rows: the kernels of csrc/interface/conv.h, and their twins.

A weight is contiguous `[out, *kernel, in]`, of any floating type, and is rounded to the features' type.
"""

from typing import Protocol

import torch
from torch import Tensor

from sparsepool.kernels.backends import kernels_on, serves, switches
from sparsepool.kernels.batch_norm import Norm, activate
from sparsepool.kernels.precision import widened
from sparsepool.kernels.tables import Pairs, Table

# The tensor cores do so many multiplications in the time that it takes to cut a table into tiles.
_WORTH_OF_TILES = 2**33
_LEAST_WORK = 2**13  # However narrow its layer, an entry of a table takes as long as so many of them.
# No other layer wants the table of a stem with more offsets than this, which outweighs all of theirs.
_MOST_OFFSETS_KEPT = 32


class Links(Protocol):
    """What `rules` plans. Each path asks for the form that suits it."""

    symmetric: bool

    def size(self, transposed: bool) -> int: ...
    def table(self, transposed: bool) -> Table: ...
    def fresh_table(self, transposed: bool) -> Table: ...
    def tiles(self, transposed: bool) -> Table: ...
    def pairs(self, transposed: bool) -> Pairs: ...


def _instructions(x: Tensor) -> tuple[bool, bool]:
    """Whether a GPU may use TF32, and whether wgmma."""
    if x.dtype is not torch.float32 or not x.is_cuda:
        return False, switches.wgmma
    matmul = torch.backends.cuda.matmul
    # Reading allow_tf32 raises once fp32_precision has been set.
    precision = getattr(matmul, "fp32_precision", None)
    return matmul.allow_tf32 if precision is None else precision == "tf32", switches.wgmma


def readable(x: Tensor) -> Tensor:
    """Rows as the kernels read them: on a GPU, padded with zeros to whole, aligned groups of 8 channels."""
    x = x.contiguous()
    if x.is_cuda and (x.shape[1] % 8 or x.data_ptr() % 16) and serves(x):
        return torch.nn.functional.pad(x, (0, -x.shape[1] % 8))
    return x


def _portable_sums(x: Tensor, matrices: Tensor, table: Table) -> Tensor:
    wide = widened(x)
    matrices = matrices.to(x.dtype).to(wide.dtype)
    out = wide.new_zeros((table.slots, matrices.shape[2]))
    with torch.autocast(x.device.type, enabled=False):
        for matrix, (inputs, outputs) in zip(matrices, table.links(x.device), strict=True):
            out[outputs] += wide[inputs] @ matrix
    return out


def conv(
    x: Tensor,
    weight: Tensor,
    links: Links,
    transposed: bool,
    bias: Tensor | None = None,
    norm: tuple | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
    backward: bool = False,
) -> Tensor:
    """`relu(norm(conv(x) + bias) + residual)` of `readable` rows, where `norm` has the fields of a Norm.

    With `backward`, `x` is the output's gradient, and the result the input's.
    """
    shape, dtype = weight.shape, x.dtype
    in_channels, out_channels = (shape[0], shape[-1]) if backward else (shape[-1], shape[0])
    transposed = transposed != backward
    flip = transposed and links.symmetric
    transposed = transposed and not flip

    if not serves(x):
        matrices = weight.flatten(1, -2).permute((1, 0, 2) if backward else (1, 2, 0))
        sums = _portable_sums(x, matrices.flip(0) if flip else matrices, links.table(transposed))
        running = Norm._make(norm) if norm else None
        return activate(sums if bias is None else sums + bias, running, residual, relu).to(dtype)

    pitch, work = x.shape[1], in_channels * out_channels
    if not x.is_cuda:
        table = links.table(transposed)
    elif pitch == 8 and dtype is not torch.float32:
        keep = weight.numel() // work <= _MOST_OFFSETS_KEPT
        table = links.table(transposed) if keep else links.fresh_table(transposed)
    elif (
        links.symmetric  # Many layers share these.
        or dtype is torch.float32
        or links.size(transposed) * max(work, _LEAST_WORK) > _WORTH_OF_TILES
    ):
        table = links.tiles(transposed)
    else:
        table = links.table(transposed)
    kernels, slots, instructions = kernels_on(x), table.slots, _instructions(x)
    out = kernels.empty((slots, out_channels), (out_channels, 1), dtype)
    if slots:
        channels, epilogue = (in_channels, out_channels), (bias, norm, residual, relu)
        kernels.conv(x, dtype, pitch, *channels, weight, backward, flip, table, epilogue, instructions, out)
    return out


def weight_gradient(x: Tensor, grad: Tensor, weight: Tensor, links: Links, transposed: bool) -> Tensor:
    """The gradient of `weight`, from `readable` rows and gradients."""
    (rows, pitch), (grad_rows, grad_pitch) = x.shape, grad.shape
    if not (rows and grad_rows):
        return torch.zeros_like(weight)
    if not serves(x):
        x, grad = widened(x), widened(grad)
        with torch.autocast(x.device.type, enabled=False):
            matrices = [
                grad[outputs].T @ x[inputs] for inputs, outputs in links.table(transposed).links(x.device)
            ]
        return torch.stack(matrices, dim=1).view(weight.shape).to(weight.dtype)
    kernels, shape, pairs = kernels_on(x), weight.shape, links.pairs(transposed)
    result = kernels.empty(tuple(shape), weight.stride(), weight.dtype)
    widths = pitch, grad_pitch, shape[-1], shape[0]
    kernels.conv_weight_grad(x, grad, x.dtype, *widths, pairs, _instructions(x), result)
    return result

"""Convolution and its gradients on contiguous rows: the kernels of csrc/interface/conv.h, and their twins.

A weight is contiguous `[out, *kernel, in]`, of any floating type, and is rounded to the features' type.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sparsepool.kernels.backends import run, serves, switches
from sparsepool.kernels.batch_norm import Norm, activate
from sparsepool.kernels.memory import empty
from sparsepool.kernels.precision import widened
from sparsepool.kernels.tables import Pairs, Table


class Links(Protocol):
    """What `rules` plans. Each path asks for the form that suits it."""

    symmetric: bool

    def table(self, transposed: bool) -> Table: ...
    def fresh_table(self, transposed: bool) -> Table: ...
    def tiles(self, transposed: bool) -> Table: ...
    def pairs(self, transposed: bool) -> Pairs: ...


class Epilogue(NamedTuple):
    """`relu(norm(sum + bias) + residual)`"""

    bias: Tensor | None = None
    norm: Norm | None = None
    residual: Tensor | None = None
    relu: bool = False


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


def _portable(x: Tensor, matrices: Tensor, table: Table, epilogue: Epilogue) -> Tensor:
    wide = widened(x)
    matrices = matrices.to(x.dtype).to(wide.dtype)
    out = wide.new_zeros((table.slots, matrices.shape[2]))
    with torch.autocast(x.device.type, enabled=False):
        for matrix, (inputs, outputs) in zip(matrices, table.links(x.device), strict=True):
            out[outputs] += wide[inputs] @ matrix
    bias, norm, residual, relu = epilogue
    return activate(out if bias is None else out + bias, norm, residual, relu).to(x.dtype)


def conv(
    x: Tensor, weight: Tensor, links: Links, transposed: bool, epilogue: Epilogue, backward: bool = False
) -> Tensor:
    """The convolution of `readable` rows or, with `backward`, the input gradient from `readable` ones."""
    shape, dtype = weight.shape, x.dtype
    in_channels, out_channels = (shape[0], shape[-1]) if backward else (shape[-1], shape[0])
    transposed = transposed != backward
    flip = transposed and links.symmetric
    transposed = transposed and not flip

    if not serves(x):
        matrices = weight.flatten(1, -2).permute((1, 0, 2) if backward else (1, 2, 0))
        return _portable(x, matrices.flip(0) if flip else matrices, links.table(transposed), epilogue)

    pitch = x.shape[1]
    if x.is_cuda and (pitch > 8 or dtype is torch.float32):
        table = links.tiles(transposed)
    elif x.is_cuda and weight.numel() > 32 * in_channels * out_channels:
        # A stem with a large kernel. No other layer wants its table, which outweighs all of theirs.
        table = links.fresh_table(transposed)
    else:
        table = links.table(transposed)
    slots, instructions = table.slots, _instructions(x)
    out = empty(x, (slots, out_channels), (out_channels, 1), dtype)
    if slots:
        channels = in_channels, out_channels
        run("conv", x, dtype, pitch, *channels, weight, backward, flip, table, epilogue, instructions, out)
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
    shape, pairs = weight.shape, links.pairs(transposed)
    result = empty(x, tuple(shape), weight.stride(), weight.dtype)
    widths = pitch, grad_pitch, shape[-1], shape[0]
    run("conv_weight_grad", x, grad, x.dtype, *widths, pairs, _instructions(x), result)
    return result

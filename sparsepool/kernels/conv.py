"""Convolution and its weight gradient: the kernels of csrc/interface/conv.h, and what they want planned.

A weight is `[out, *kernel, in / groups]`, of any floating type, and is rounded to the features' type.
With one group, rows may have further columns of zeros.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsepool.kernels import conv_twins, groups
from sparsepool.kernels.active_pooling import with_sums
from sparsepool.kernels.backends import KERNEL_DTYPES, kernels_on, switches
from sparsepool.kernels.batch_norm import Norm
from sparsepool.kernels.operators import operator
from sparsepool.kernels.search import Reading, pair_fields, reading_of
from sparsepool.kernels.tables import Links

# The tensor cores do so many multiplications in the time that it takes to cut a table into tiles.
_WORTH_OF_TILES = 2**33
_LEAST_WORK = 2**13  # However narrow its layer, an entry of a table takes as long as so many of them.
# No other layer wants the tables of a stem with more offsets than this, which outweigh all of theirs.
_MOST_OFFSETS_KEPT = 32
# A GPU reads rows 16 bytes at a time. With just one such read, it takes a kernel that needs a plain table.
_ROW_MULTIPLE = 8


class Wanted(NamedTuple):
    """What to plan for a layer: the forms of its tables, as `build_table` names them, and whether pairs."""

    table: str
    reverse: str = ""
    pairs: bool = False


def wanted_by(
    features: Tensor,
    weight: Tensor,
    group_count: int,
    rows: tuple[int, int] | None,
    needs: tuple[bool, bool] | None,
) -> Wanted:
    """The one place that chooses between a plain table and tiles.

    Args:
        rows: of the output and of the input. None if many layers share the tables, or the rows are symbols.
        needs: whether the features need a gradient, and whether the weight does. None for a twin alone.
    """
    shape = weight.shape
    out_channels, in_channels = shape[0], shape[-1] * group_count
    if needs is None:
        return Wanted("plain")
    if groups.is_depthwise(weight, group_count):
        return Wanted("plain", "plain" * needs[0])
    weights = weight.numel()
    offsets = weights // (out_channels * shape[-1])
    is_stem = in_channels <= _ROW_MULTIPLE and offsets > _MOST_OFFSETS_KEPT
    if not features.is_cuda or features.dtype not in KERNEL_DTYPES:
        return Wanted(
            "plain", "plain" * needs[0], needs[1] and features.dtype in KERNEL_DTYPES and not is_stem
        )
    tiles_pay = [True, True]
    if rows is not None and features.dtype is not torch.float32:
        tiles_pay = [count * max(weights, offsets * _LEAST_WORK) > _WORTH_OF_TILES for count in rows]
    table = "tiles" if tiles_pay[0] and in_channels > _ROW_MULTIPLE else "" if is_stem else "plain"
    reverse = "tiles" if tiles_pay[1] and out_channels > _ROW_MULTIPLE else "plain"
    return Wanted(table, reverse * needs[0], needs[1] and not is_stem)


def padding_of(features: Tensor) -> int:
    """How many columns of zeros the kernels want after each row."""
    return -features.shape[1] % _ROW_MULTIPLE if features.is_cuda else 0


def padded(rows: Tensor) -> Tensor:
    """Rows as the kernels read them: contiguous and, on a GPU, in whole and aligned groups of 8 channels."""
    rows = rows.contiguous()
    if rows.is_cuda and (rows.shape[1] % _ROW_MULTIPLE or rows.data_ptr() % 16):
        return torch.nn.functional.pad(rows, (0, padding_of(rows)))
    return rows


def _instructions(features: Tensor) -> dict:
    tf32 = False
    if features.dtype is torch.float32 and features.is_cuda:
        matmul = torch.backends.cuda.matmul
        # Reading allow_tf32 raises once fp32_precision has been set.
        precision = getattr(matmul, "fp32_precision", None)
        tf32 = matmul.allow_tf32 if precision is None else precision == "tf32"
    return {"tf32": tf32, "wgmma": switches.wgmma, "capability": switches.capability}


def _is_narrow(features: Tensor) -> bool:
    return features.is_cuda and features.shape[1] <= _ROW_MULTIPLE


def _dense(features: Tensor, weight: Tensor, table: Reading, backward: bool, epilogue: dict) -> Tensor:
    features, kernels, shape = padded(features), kernels_on(features), weight.shape
    channels = [shape[0], shape[-1]]
    if weight.is_contiguous():
        strides = [table.offsets * shape[-1], shape[-1], 1]
    else:
        weight = weight.flatten(1, -2)
        strides = list(weight.stride())
    if backward:
        channels, strides = channels[::-1], strides[::-1]
    out = kernels.empty((table.slots, channels[0]), (channels[0], 1), features.dtype)
    if table.slots:
        kernels.conv(
            features=features,
            dtype=features.dtype,
            pitch=features.shape[1],
            out_channels=channels[0],
            in_channels=channels[1],
            weight=weight,
            strides={"out": strides[0], "offset": strides[1], "in_": strides[2]},
            flip=table.flip,
            table=table,
            epilogue=epilogue,
            instructions=_instructions(features),
            out=out,
        )
    return out


def _fake_conv(
    features: Tensor, weight: Tensor, _: Tensor | None, links: Links, group_count: int, backward: bool
) -> Tensor:
    rows = (links.inputs if backward else links.outputs).coords.shape[0]
    return features.new_empty((rows, weight.shape[-1] * group_count if backward else weight.shape[0]))


@operator(fake=_fake_conv, twin=conv_twins.conv, standard=conv_twins.standard_conv)
def conv(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    links: Links,
    group_count: int = 1,
    backward: bool = False,
) -> Tensor:
    """With `backward`, the features are the output's gradient, and the result is the input's."""
    if group_count == 1:
        table = reading_of(links, backward, plain=_is_narrow(features))
        return _dense(with_sums(features, table.sums), weight, table, backward, {"bias": bias})
    depthwise = groups.is_depthwise(weight, group_count)
    table = reading_of(links, backward, plain=depthwise)
    features = with_sums(features, table.sums).contiguous()
    if depthwise:
        return groups.depthwise(features, weight, bias, table)

    def convolve(rows: Tensor, block: Tensor, shift: Tensor | None) -> Tensor:
        own = reading_of(links, backward, plain=True) if _is_narrow(rows) else table
        return _dense(rows, block, own, False, {"bias": shift})

    weight = groups.swapped(weight, group_count) if backward else weight
    return groups.in_bundles(features, weight, bias, group_count, table, convolve)


@operator(
    fake=lambda features, weight, bias, residual, norm, links, relu: features.new_empty(
        (links.outputs.coords.shape[0], weight.shape[0])
    ),
    twin=conv_twins.conv_norm,
    standard=conv_twins.standard_conv_norm,
)
def conv_norm(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm: Norm,
    links: Links,
    relu: bool,
) -> Tensor:
    """`relu(norm(conv(features) + bias) + residual)` in one kernel: one group, and the running statistics."""
    residual = None if residual is None else residual.contiguous()
    epilogue = {"bias": bias, "norm": norm.fields(), "residual": residual, "relu": relu}
    return _dense(features, weight, reading_of(links, plain=_is_narrow(features)), False, epilogue)


def _dense_weight_grad(features: Tensor, grad: Tensor, pairs: dict, result: Tensor) -> Tensor:
    features, grad = padded(features), padded(grad)
    kernels_on(features).conv_weight_grad(
        features=features,
        grad=grad,
        dtype=features.dtype,
        pitch=features.shape[1],
        grad_pitch=grad.shape[1],
        in_channels=result.shape[-1],
        out_channels=result.shape[0],
        pairs=pairs,
        instructions=_instructions(features),
        weight_grad=result,
    )
    return result


@operator(fake=lambda features, grad, like, *_: like.new_empty(like.shape), twin=conv_twins.weight_grad)
def conv_weight_grad(features: Tensor, grad: Tensor, like: Tensor, links: Links, group_count: int) -> Tensor:
    """The gradient of a weight with the shape and type of `like`."""
    if not (features.shape[0] and grad.shape[0]):
        return like.new_zeros(like.shape)
    if group_count == 1:
        contiguous = like.is_contiguous()
        layout = tuple(like.shape), like.stride(), like.dtype
        result = kernels_on(features).empty(*layout) if contiguous else like.new_empty(like.shape)
        return _dense_weight_grad(features, grad, pair_fields(links), result)
    if groups.is_depthwise(like, group_count):
        return groups.depthwise_weight_grad(features, grad, like, reading_of(links, plain=True))
    pairs = pair_fields(links)
    return groups.weight_grad_in_bundles(
        features, grad, like, group_count, lambda *rows, result: _dense_weight_grad(*rows, pairs, result)
    )

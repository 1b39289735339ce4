"""Convolution and its weight gradient: the kernels of csrc/interface/conv.h, and what they want planned.

A weight is `[out, *kernel, in / groups]`, of any floating type, and is rounded to the features' type.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsepool.kernels import conv_twins, groups
from sparsepool.kernels.active_pooling import with_sums
from sparsepool.kernels.backends import KERNEL_DTYPES, Kernels, kernels_on, switches
from sparsepool.kernels.batch_norm import Norm
from sparsepool.kernels.operators import operator
from sparsepool.kernels.search import Reading, pair_fields, reading_of
from sparsepool.kernels.tables import Axes, Links

# The tensor cores do so many multiplications in the time that it takes to cut a table into tiles.
_WORTH_OF_TILES = 2**33
_LEAST_WORK = 2**13  # However narrow its layer, an entry of a table takes as long as so many of them.
# No other layer wants the tables of a stem with more offsets than this, which outweigh all of theirs.
_MOST_OFFSETS_KEPT = 32
# A GPU reads rows 16 bytes at a time. With just one such read, it takes a kernel that needs a plain table.
ROW_MULTIPLE = 8


class Wanted(NamedTuple):
    """What to plan for a layer: the forms of its tables, as `build_table` names them, and whether pairs."""

    table: str
    reverse: str = ""
    pairs: bool = False


def wanted_by(
    shape: Axes,
    group_count: int,
    dtype: torch.dtype,
    is_cuda: bool,
    needs: tuple[bool, bool],
    rows: tuple[int, int] | None = None,
) -> Wanted:
    """The one place that chooses between a plain table and tiles.

    Args:
        shape: of the weight.
        needs: whether the features need a gradient, and whether the weight does.
        rows: of the output and of the input. None if many layers share the tables, or the rows are symbols.
    """
    out_channels, in_channels, offsets = shape[0], shape[-1] * group_count, math.prod(shape[1:-1])
    if groups.is_depthwise(shape, group_count):
        return Wanted("plain", "plain" * needs[0])
    is_stem = in_channels <= ROW_MULTIPLE and offsets > _MOST_OFFSETS_KEPT
    pairs = needs[1] and dtype in KERNEL_DTYPES and not is_stem
    if not is_cuda or dtype not in KERNEL_DTYPES:
        return Wanted("plain", "plain" * needs[0], pairs)
    tiles_pay = [True, True]
    if rows is not None and dtype is not torch.float32:
        work = offsets * max(out_channels * shape[-1], _LEAST_WORK)
        tiles_pay = [count * work > _WORTH_OF_TILES for count in rows]
    table = "tiles" if tiles_pay[0] and in_channels > ROW_MULTIPLE else "" if is_stem else "plain"
    reverse = "tiles" if tiles_pay[1] and out_channels > ROW_MULTIPLE else "plain"
    return Wanted(table, reverse * needs[0], pairs)


wanted_when_shared = functools.lru_cache(maxsize=1024)(wanted_by)


def allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    # Reading allow_tf32 raises once fp32_precision has been set.
    precision = getattr(matmul, "fp32_precision", None)
    return matmul.allow_tf32 if precision is None else precision == "tf32"


def _is_narrow(features: Tensor) -> bool:
    return features.is_cuda and features.shape[1] <= ROW_MULTIPLE


def _tail_fields(tail: Tensor) -> dict:
    return {"features": tail.contiguous(), "pitch": tail.shape[1]}


def dense(
    kernels: Kernels,
    features: Tensor,
    weight: Tensor,
    table: Reading,
    backward: bool = False,
    bias: Tensor | None = None,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
    tail: Tensor | None = None,
) -> Tensor:
    """One group's kernel, over a table of the form that it wants, with the epilogue of `conv_norm`.

    On a GPU, the features' last channels may lie apart in a `tail`.
    """
    shape, dtype, slots = weight.shape, features.dtype, table.slots
    (rows, pitch), outputs, inputs = features.shape, shape[0], shape[-1]
    if weight.is_contiguous():
        out_stride, offset_stride, in_stride = table.offsets * inputs, inputs, 1
    else:
        weight = weight.flatten(1, -2)
        out_stride, offset_stride, in_stride = weight.stride()
    if backward:
        outputs, inputs, out_stride, in_stride = inputs, outputs, in_stride, out_stride
    out = kernels.empty((slots, outputs), (outputs, 1), dtype)
    if slots:
        residual = None if residual is None else residual.contiguous()
        kernels.conv(
            features=features.contiguous(),
            dtype=dtype,
            rows=rows,
            pitch=pitch if tail is None else inputs,
            tail=None if tail is None else _tail_fields(tail),
            out_channels=outputs,
            in_channels=inputs,
            weight=weight,
            strides={"out": out_stride, "offset": offset_stride, "in_": in_stride},
            flip=table.flip,
            table=table,
            epilogue={"bias": bias, "norm": norm, "residual": residual, "relu": relu},
            tf32=dtype is torch.float32 and features.is_cuda and allows_tf32(),
            instructions=switches,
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
        rows = with_sums(features, table.sums) if links.repeats else features
        return dense(kernels_on(rows), rows, weight, table, backward, bias)
    depthwise = groups.is_depthwise(weight.shape, group_count)
    table = reading_of(links, backward, plain=depthwise)
    features = with_sums(features, table.sums).contiguous()
    if depthwise:
        return groups.depthwise(features, weight, bias, table)

    def convolve(rows: Tensor, block: Tensor, shift: Tensor | None) -> Tensor:
        own = reading_of(links, backward, plain=True) if _is_narrow(rows) else table
        return dense(kernels_on(rows), rows, block, own, False, shift)

    weight = groups.swapped(weight, group_count) if backward else weight
    return groups.in_bundles(features, weight, bias, group_count, table, convolve)


def fake_conv_norm(features: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return _fake_conv(features, weight, None, others[-2], 1, False)


@operator(fake=fake_conv_norm, twin=conv_twins.conv_norm, standard=conv_twins.standard_conv_norm)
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
    table = reading_of(links, plain=_is_narrow(features))
    return dense(kernels_on(features), features, weight, table, False, bias, norm, residual, relu)


def dense_grad(
    kernels: Kernels, grad: Tensor, weight: Tensor, added: Tensor | None, links: Links, table: Reading | None
) -> Tensor:
    """The gradient of one group's features, plus `added`. Without the reverse `table`, it finds one."""
    if table is None:
        table = reading_of(links, True, plain=_is_narrow(grad))
        grad = with_sums(grad, table.sums) if links.repeats else grad
    return dense(kernels, grad, weight, table, True, None, None, added)


@operator(
    fake=lambda grad, weight, added, links: added.new_empty(added.shape),
    twin=lambda grad, weight, added, links: conv_twins.conv(grad, weight, None, links, 1, True) + added,
)
def add_conv_grad(grad: Tensor, weight: Tensor, added: Tensor, links: Links) -> Tensor:
    """`dense_grad` for a traced program. It has no derivative."""
    return dense_grad(kernels_on(grad), grad, weight, added, links, None)


def dense_weight_grad(
    kernels: Kernels,
    features: Tensor,
    grad: Tensor,
    pairs: dict,
    shape: Axes,
    dtype: torch.dtype,
    tail: Tensor | None = None,
) -> Tensor:
    """One group's kernel, with rows on both sides."""
    (rows, pitch), (grad_rows, grad_pitch), features_type = features.shape, grad.shape, features.dtype
    result = kernels.empty(shape, _contiguous_strides(shape), dtype)
    kernels.conv_weight_grad(
        features=features.contiguous(),
        grad=grad.contiguous(),
        dtype=features_type,
        rows=rows,
        grad_rows=grad_rows,
        pitch=pitch if tail is None else shape[-1],
        tail=None if tail is None else _tail_fields(tail),
        grad_pitch=grad_pitch,
        in_channels=shape[-1],
        out_channels=shape[0],
        pairs=pairs,
        tf32=features_type is torch.float32 and features.is_cuda and allows_tf32(),
        instructions=switches,
        weight_grad=result,
    )
    return result


@functools.lru_cache(maxsize=1024)
def _contiguous_strides(shape: Axes) -> Axes:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@operator(fake=lambda features, grad, like, *_: like.new_empty(like.shape), twin=conv_twins.weight_grad)
def conv_weight_grad(features: Tensor, grad: Tensor, like: Tensor, links: Links, group_count: int) -> Tensor:
    """The gradient of a weight with the shape and type of `like`."""
    if not (features.shape[0] and grad.shape[0]):
        return like.new_zeros(like.shape)
    if groups.is_depthwise(like.shape, group_count):
        return groups.depthwise_weight_grad(features, grad, like, reading_of(links, plain=True))
    pairs = pair_fields(links)

    def weight_grad(rows: Tensor, grads: Tensor, shape: Axes) -> Tensor:
        return dense_weight_grad(kernels_on(rows), rows, grads, pairs, shape, like.dtype)

    if group_count == 1:
        return weight_grad(features, grad, tuple(like.shape))
    return groups.weight_grad_in_bundles(features, grad, like, group_count, weight_grad)

"""Pooling over windows and its gradient: the kernels of csrc/interface/pooling.h, and their twins."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sparsepool.kernels.backends import kernels_on
from sparsepool.kernels.indexing import rows_or_zeros
from sparsepool.kernels.operators import operator
from sparsepool.kernels.precision import widened
from sparsepool.kernels.search import Reading, reading_of
from sparsepool.kernels.tables import Links


class Pooled(NamedTuple):
    out: Tensor
    record: Tensor | None  # For the gradient: each window's count for a mean, each value's offset for a max.


def _room(features: Tensor, links: Links, mode: str, for_backward: bool) -> Pooled:
    shape, record = (links.outputs.coords.shape[0], features.shape[1]), None
    if for_backward and mode == "mean":
        record = features.new_empty(shape[0], dtype=torch.int32)
    elif for_backward and mode == "max":
        record = features.new_empty(shape, dtype=torch.int16)
    return Pooled(features.new_empty(shape), record)


def _run(
    kernel: Callable, rows: Tensor, table: Reading, mode: str, record: Tensor | None, out: Tensor
) -> None:
    if out.numel():
        counts, winners = (record, None) if mode == "mean" else (None, record)
        kernel(
            features=rows.contiguous(),
            dtype=rows.dtype,
            channels=rows.shape[1],
            table=table,
            mode=mode,
            counts=counts,
            winners=winners,
            out=out,
        )


def _table(links: Links, backward: bool) -> Reading:
    """Winners name the kernel's offsets, so the table must have them in its order."""
    table = reading_of(links, backward, plain=True)
    if table.flip and table.neighbors is not None:
        return table._replace(neighbors=table.neighbors.flip(0), flip=False)
    return table


def _twin(features: Tensor, links: Links, mode: str, for_backward: bool) -> Pooled:
    neighbors = reading_of(links).by_row(features.device)
    wide = torch.cat([widened(features.new_zeros((1, features.shape[1]))), widened(features)])
    out = wide.new_zeros((neighbors.shape[1], features.shape[1]))
    record = torch.full_like(out, -1, dtype=torch.int32)
    for offset, rows in enumerate(neighbors.unbind()):
        values = wide[rows + 1]
        if mode == "max":
            wins = (rows >= 0)[:, None] & ((record < 0) | (values > out) | (values.isnan() & ~out.isnan()))
            out, record = torch.where(wins, values, out), torch.where(wins, offset, record)
        else:
            out = out + values
    if mode == "mean":
        record = (neighbors >= 0).int().sum(0, dtype=torch.int32)
        out = out / record.clamp(min=1)[:, None]
    keeps = for_backward and mode != "sum"
    return Pooled(out.to(features.dtype), (record.short() if mode == "max" else record) if keeps else None)


@operator(fake=_room, twin=_twin)
def pool(features: Tensor, links: Links, mode: str, for_backward: bool) -> Pooled:
    """The "sum", "mean" or "max" of each output site's neighbours."""
    out, record = _room(features, links, mode, for_backward)
    _run(kernels_on(features).pooling, features, _table(links, False), mode, record, out)
    return Pooled(out, record)


def _room_for_grad(grad: Tensor, links: Links, *_: object) -> Tensor:
    return grad.new_empty((links.inputs.coords.shape[0], grad.shape[1]))


def _grad_twin(grad: Tensor, links: Links, mode: str, record: Tensor | None) -> Tensor:
    shares = widened(grad)
    if mode == "mean" and record is not None:
        shares = shares / record.clamp(min=1)[:, None]
    sums = widened(_room_for_grad(grad, links).zero_())
    for offset, windows in enumerate(reading_of(links, backward=True).by_row(grad.device)):
        won = shares.where(record == offset, 0) if mode == "max" and record is not None else shares
        sums = sums + rows_or_zeros(won, windows)
    return sums.to(grad.dtype)


@operator(fake=_room_for_grad, twin=_grad_twin)
def pool_grad(grad: Tensor, links: Links, mode: str, record: Tensor | None) -> Tensor:
    out = _room_for_grad(grad, links)
    _run(kernels_on(grad).pooling_grad, grad, _table(links, True), mode, record, out)
    return out

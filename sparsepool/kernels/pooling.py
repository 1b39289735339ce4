"""Pooling over windows and its gradient: the kernels of csrc/interface/pooling.h, and their twins.

A record is what the gradient needs: each window's count for a mean, each value's offset for a max.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from sparsepool.kernels.backends import kernels_on, serves
from sparsepool.kernels.precision import widened
from sparsepool.kernels.tables import Table

_MODES = {"sum": 0, "mean": 1, "max": 2}


def _run(kernel: Callable, x: Tensor, table: Table, mode: str, record: Tensor | None) -> Tensor:
    x = x.contiguous()
    out = x.new_empty((table.slots, x.shape[1]))
    counts, winners = (record, None) if mode == "mean" else (None, record)
    if out.numel():
        kernel(x, x.dtype, x.shape[1], table, _MODES[mode], counts, winners, out)
    return out


def _portable_max(x: Tensor, table: Table) -> tuple[Tensor, Tensor]:
    out = x.new_zeros((table.slots, x.shape[1]))
    winners = torch.full_like(out, -1, dtype=torch.int16)
    for offset, (inputs, outputs) in enumerate(table.links(x.device)):
        values, best, holders = x[inputs], out[outputs], winners[outputs]
        wins = (holders < 0) | (values > best) | (values.isnan() & ~best.isnan())
        out[outputs], winners[outputs] = values.where(wins, best), holders.masked_fill(wins, offset)
    return out, winners


def _portable_sum(x: Tensor, table: Table, mode: str) -> tuple[Tensor, Tensor | None]:
    sums = widened(x.new_zeros((table.slots, x.shape[1])))
    counts = x.new_zeros(table.slots, dtype=torch.int32)
    for inputs, outputs in table.links(x.device):
        sums[outputs] += x[inputs]
        counts[outputs] += 1
    return (
        (sums.to(x.dtype), None)
        if mode == "sum"
        else ((sums / counts.clamp(min=1)[:, None]).to(x.dtype), counts)
    )


def pool(x: Tensor, table: Table, mode: str, for_backward: bool) -> tuple[Tensor, Tensor | None]:
    """The pooled rows, and their record."""
    if not serves(x):
        return _portable_max(x, table) if mode == "max" else _portable_sum(x, table, mode)
    record = None
    if for_backward and mode == "mean":
        record = x.new_empty(table.slots, dtype=torch.int32)
    elif for_backward and mode == "max":
        record = x.new_empty((table.slots, x.shape[1]), dtype=torch.int16)
    return _run(kernels_on(x).pooling, x, table, mode, record), record


def gradient(grad: Tensor, reverse: Table, mode: str, record: Tensor | None) -> Tensor:
    if serves(grad):
        return _run(kernels_on(grad).pooling_grad, grad, reverse, mode, record)
    sums = widened(grad.new_zeros((reverse.slots, grad.shape[1])))
    for offset, (windows, rows) in enumerate(reverse.links(grad.device)):
        shares = widened(grad[windows])
        if record is not None:
            kept = record[windows]
            shares = shares / kept[:, None] if mode == "mean" else shares.where(kept == offset, 0)
        sums[rows] += shares
    return sums.to(grad.dtype)

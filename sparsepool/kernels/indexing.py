"""Sorting, searching and refusing for the twins, in forms that ONNX has too."""

import torch
from torch import Tensor

from sparsepool.kernels.tracing import exporting_to_onnx


def stable_sort(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The keys ascending, and where each came from. ONNX's TopK breaks ties by position."""
    if exporting_to_onnx():
        return tuple(keys.topk(keys.shape[0], largest=False))  # type: ignore[return-value]
    return tuple(keys.sort(stable=True))  # type: ignore[return-value]


def positions(like: Tensor) -> Tensor:
    """0, 1, 2, ... for each row."""
    return torch.arange(like.shape[0], device=like.device)


def unsorted(values: Tensor, order: Tensor) -> Tensor:
    """Undoes a sort of one axis: row `order[i]` of the result is `values[i]`."""
    return torch.zeros_like(values).scatter(0, order.long(), values)


def searchsorted(keys: Tensor, wanted: Tensor) -> Tensor:
    """For each of `wanted`, which has one axis, how many of the ascending `keys` are less."""
    if not exporting_to_onnx():
        return torch.searchsorted(keys, wanted)
    count = wanted.shape[0]
    order = stable_sort(torch.cat([wanted, keys]))[1]
    keys_before = unsorted((order >= count).long().cumsum(0), order)
    return keys_before.narrow(0, 0, count)


def gathered(matrix: Tensor, rows: Tensor) -> Tensor:
    """`matrix[rows]`, as one Gather."""
    return torch.nn.functional.embedding(rows, matrix)


def after_zeros(values: Tensor) -> Tensor:
    """A row of zeros, and then `values`. Torch 2.4's `pad` would refuse rows without channels."""
    return torch.cat([values.new_zeros((1, *values.shape[1:])), values])


def rows_or_zeros(values: Tensor, rows: Tensor) -> Tensor:
    """`values[rows]`, with zeros where a row is -1."""
    return after_zeros(values)[rows.long() + 1]


def refusing(faults: Tensor, integers: Tensor) -> Tensor:
    """`integers`, unless there is a fault. ONNX cannot raise an error, but its Gather fails out of bounds."""
    return integers + integers.new_zeros(1).index_select(0, faults.any().long()[None])

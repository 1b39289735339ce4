"""Convolution in plain torch: an offset at a time, or for ONNX in a few large operators."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from sparsepool.kernels.active_pooling import with_sums
from sparsepool.kernels.batch_norm import Norm, activate
from sparsepool.kernels.cells import true_places
from sparsepool.kernels.groups import swapped
from sparsepool.kernels.indexing import gathered
from sparsepool.kernels.precision import widened
from sparsepool.kernels.search import Reading, reading_of
from sparsepool.kernels.tables import Links

_BLOCK_PAIRS = 128
_OFFSETS_AT_A_TIME = 9
_known_blocks = WeakTensorKeyDictionary()  # By table, for the layers that share one in an export.

# Of rows [N, groups, in] and matrices [offsets, groups, in, out] over a table, as [slots, groups * out].
Sums = Callable[[Tensor, Tensor, Reading], Tensor]


def _without_autocast(like: Tensor) -> contextlib.AbstractContextManager:
    kind = like.device.type
    return (
        torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else contextlib.nullcontext()
    )


def _in_groups(rows: Tensor, groups: int, channels: int) -> Tensor:
    return widened(rows).unflatten(1, (groups, channels))


def _products(rows: Tensor, matrices: Tensor) -> Tensor:
    """`[..., n, groups, in]` by `[..., groups, in, out]`, as `[..., n, groups * out]`."""
    if matrices.shape[-3] == 1:
        return rows.squeeze(-2) @ matrices.squeeze(-3)
    if matrices.shape[-2] == 1:
        return (rows * matrices.squeeze(-2).unsqueeze(-3)).flatten(-2)
    return (rows.transpose(-3, -2) @ matrices).transpose(-3, -2).flatten(-2)


def _sums_by_offset(rows: Tensor, matrices: Tensor, table: Reading) -> Tensor:
    # Made from both operands, so that under vmap it has the batch of either.
    nothing = _products(rows[:0], matrices[0])
    sums = nothing.new_zeros((table.slots, nothing.shape[1]))
    for matrix, (inputs, outputs) in zip(matrices, table.pairs(rows.device), strict=True):
        sums.index_add_(0, outputs, _products(rows[inputs], matrix))
    return sums


def _blocks(neighbors: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The input rows of each block, its offset, and where each output row finds its products."""
    exists, lanes = neighbors >= 0, torch.arange(_BLOCK_PAIRS, device=neighbors.device)
    # Each offset's list is filled up to whole blocks, with at least one row of zeros.
    filling = lanes >= exists.long().sum(1, keepdim=True) % _BLOCK_PAIRS
    listed = torch.cat([exists, filling], dim=1)
    entries = true_places(listed.flatten()).squeeze(1)
    firsts = torch.arange(entries.shape[0] // _BLOCK_PAIRS, device=neighbors.device) * _BLOCK_PAIRS
    torch._check(firsts.shape[0] >= 2)
    offsets = entries.index_select(0, firsts) // listed.shape[1]
    inputs = torch.nn.functional.pad(neighbors, (0, _BLOCK_PAIRS), value=-1).flatten()
    inputs = inputs.index_select(0, entries)[firsts.unsqueeze(1) + lanes]
    places = listed.flatten().long().cumsum(0).view(listed.shape) - 1
    places = torch.where(exists, places.narrow(1, 0, neighbors.shape[1]), places[:, -1:])
    return inputs + 1, offsets, list(places.split(_OFFSETS_AT_A_TIME))


def _sums_in_blocks(rows: Tensor, matrices: Tensor, table: Reading) -> Tensor:
    """All pairs in one batched product, whose blocks each have one offset.

    Each output row then gathers its products: ONNX Runtime's ScatterND loses updates on several threads, and
    its ScatterElements is ten times as slow.
    """
    if table.neighbors is None:
        return _products(rows, matrices[0])
    known = _known_blocks.setdefault(table.neighbors, {})
    if table.flip not in known:
        known[table.flip] = _blocks(table.by_row(rows.device))
    inputs, offsets, places = known[table.flip]
    flat = torch.nn.functional.pad(rows.flatten(1), (0, 0, 1, 0))
    products = _products(
        gathered(flat, inputs).unflatten(2, rows.shape[1:]), matrices.index_select(0, offsets)
    ).flatten(0, 1)
    first, *others = (gathered(products, some).sum(0) for some in places)
    return sum(others, first)


def _conv(
    sums: Sums,
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    links: Links,
    groups: int,
    backward: bool,
) -> Tensor:
    """Not yet rounded."""
    table = reading_of(links, backward)
    weight = widened((swapped(weight, groups) if backward else weight).to(features.dtype))
    rows = _in_groups(with_sums(features, table.sums), groups, weight.shape[-1])
    with _without_autocast(rows):
        out = sums(
            rows, weight.flatten(1, -2).unflatten(0, (groups, -1)).permute(2, 0, 3, 1).contiguous(), table
        )
    return out if bias is None else out + bias


def _twins(sums: Sums) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    def conv(features: Tensor, *others: object) -> Tensor:
        return _conv(sums, features, *others).to(features.dtype)  # type: ignore[arg-type]

    def conv_norm(
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        norm: Norm,
        links: Links,
        relu: bool,
    ) -> Tensor:
        out = _conv(sums, features, weight, bias, links, 1, False)
        return activate(out, norm, norm.running_mean, norm.running_var, residual, relu).to(features.dtype)

    return conv, conv_norm


conv, conv_norm = _twins(_sums_by_offset)
standard_conv, standard_conv_norm = _twins(_sums_in_blocks)


def weight_grad(features: Tensor, grad: Tensor, like: Tensor, links: Links, groups: int) -> Tensor:
    rows = _in_groups(features, groups, like.shape[-1]).transpose(0, 1)
    grads = _in_groups(grad, groups, like.shape[0] // groups).transpose(0, 1)
    with _without_autocast(rows):
        pairs = reading_of(links).pairs(rows.device)
        matrices = [grads[:, outputs].mT @ rows[:, inputs] for inputs, outputs in pairs]
    return torch.stack(matrices, dim=2).view(like.shape).to(like.dtype)

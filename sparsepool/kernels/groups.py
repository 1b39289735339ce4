"""Grouped convolution: a kernel of its own for a group a channel, and dense blocks for wider groups."""

from collections.abc import Callable

import torch
from torch import Tensor

from sparsepool.kernels.backends import kernels_on
from sparsepool.kernels.search import Reading

# Up to so many channels, multiplying by zeros costs less than another pass over the table.
_GPU_BUNDLE, _CPU_BUNDLE = 128, 32


def is_depthwise(shape: tuple[int, ...], groups: int) -> bool:
    return groups > 1 and shape[0] == groups and shape[-1] == 1


def swapped(weight: Tensor, groups: int) -> Tensor:
    """The weight from each group's outputs to its inputs."""
    return weight.unflatten(0, (groups, -1)).transpose(1, -1).flatten(0, 1)


def depthwise(features: Tensor, weight: Tensor, bias: Tensor | None, table: Reading) -> Tensor:
    kernels, channels = kernels_on(features), features.shape[1]
    out = kernels.empty((table.slots, channels), (channels, 1), features.dtype)
    kernels.depthwise(
        features=features,
        dtype=features.dtype,
        channels=channels,
        table=table,
        weight=weight.contiguous(),
        flip=table.flip,
        bias=bias,
        out=out,
    )
    return out


def depthwise_weight_grad(features: Tensor, grad: Tensor, like: Tensor, table: Reading) -> Tensor:
    out = like.new_empty((like.shape[0], table.offsets))
    kernels_on(features).depthwise_weight_grad(
        features=features.contiguous(),
        grad=grad.contiguous(),
        dtype=features.dtype,
        channels=features.shape[1],
        table=table,
        out=out,
    )
    return (out.flip(1) if table.flip else out).view(like.shape)


def _bundle(weight: Tensor, groups: int) -> tuple[int, int, int]:
    """How many groups run at a time, and the outputs and inputs of each."""
    outputs, inputs = weight.shape[0] // groups, weight.shape[-1]
    return max((_CPU_BUNDLE if weight.is_cpu else _GPU_BUNDLE) // max(inputs, outputs), 1), outputs, inputs


def in_bundles(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: int,
    table: Reading,
    convolve: Callable[[Tensor, Tensor, Tensor | None], Tensor],
) -> Tensor:
    """Narrow groups share one plain convolution, as the blocks on its weight's diagonal."""
    count, outputs, inputs = _bundle(weight, groups)
    weight = weight.contiguous()
    blocks = weight.view(groups, outputs, -1, inputs).split(count)
    biases = [None] * len(blocks) if bias is None else bias.split(count * outputs)
    parts = []
    for rows, block, shift in zip(features.split(count * inputs, dim=1), blocks, biases, strict=True):
        diagonal = block.movedim(0, -1).diag_embed(dim1=0, dim2=3)  # [groups, out, offsets, groups, in]
        parts.append(convolve(rows, diagonal.reshape(-1, table.offsets, rows.shape[1]), shift))
    out = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
    if count > 1:
        kernels_on(features).separate_groups(
            features=features,
            dtype=features.dtype,
            groups=groups,
            group_inputs=inputs,
            group_outputs=outputs,
            weight=weight,
            flip=table.flip,
            bias=bias,
            table=table,
            out=out,
        )
    return out


def weight_grad_in_bundles(
    features: Tensor, grad: Tensor, like: Tensor, groups: int, weight_grad: Callable[..., Tensor]
) -> Tensor:
    count, outputs, inputs = _bundle(like, groups)
    blocks, offsets = [], like[0].numel() // inputs
    for rows, grads in zip(features.split(count * inputs, 1), grad.split(count * outputs, 1), strict=True):
        whole = weight_grad(rows, grads, (grads.shape[1], offsets, rows.shape[1]))
        whole = whole.view(-1, outputs, offsets, rows.shape[1] // inputs, inputs)
        blocks.append(whole.diagonal(dim1=0, dim2=3).movedim(-1, 0))
    return torch.cat(blocks).contiguous().view(like.shape)

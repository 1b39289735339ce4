"""Grouped convolution: a kernel of its own for groups of one input, and dense blocks for wider ones."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sparsepool.functional.graph import differentiable_once, direct_apply, graph_is_retained
from sparsepool.functional.routes import Route
from sparsepool.kernels import depthwise as kernels
from sparsepool.kernels.precision import sum_type
from sparsepool.rules.links import Links

# Up to so many channels, multiplying by zeros costs less than another pass over the table.
_GPU_BUNDLE, _CPU_BUNDLE = 128, 32


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, plan: tuple[Links, bool]) -> Tensor:
        ctx.plan = plan
        ctx.save_for_backward(x, weight)
        return kernels.depthwise(x, weight, bias, *plan)

    @staticmethod
    @differentiable_once
    def backward(ctx: Any, grad: Tensor) -> tuple:
        x, weight = ctx.saved_tensors
        links, transposed = ctx.plan
        if not graph_is_retained(ctx):
            del ctx.plan
        for_x, for_weight, for_bias, _ = ctx.needs_input_grad
        grad = grad.contiguous()
        return (
            kernels.depthwise(grad, weight, None, links, not transposed) if for_x else None,
            kernels.weight_gradient(x, grad, weight, links.table(transposed)) if for_weight else None,
            grad.sum(0, dtype=sum_type(grad)) if for_bias else None,
            None,
        )


_apply_depthwise = direct_apply(_Depthwise)


def depthwise(features: Tensor, weight: Tensor, bias: Tensor | None, route: Route) -> Tensor:
    """The convolution whose groups have one input channel each, and any number of outputs."""
    if (outputs := weight.shape[0] // features.shape[1]) > 1:
        features = features[:, :, None].expand(-1, -1, outputs).flatten(1)
    return _apply_depthwise(features.contiguous(), weight.contiguous(), bias, (route.links, route.transposed))


def bundles(
    features: Tensor, weight: Tensor, bias: Tensor | None, groups: int
) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    """Plain convolutions whose results, side by side, are the grouped one's.

    Narrow groups share one, as the blocks on its weight's diagonal.
    """
    outputs, *size, inputs = weight.shape[0] // groups, *weight.shape[1:]
    count = max((_CPU_BUNDLE if features.is_cpu else _GPU_BUNDLE) // max(inputs, outputs), 1)
    blocks = weight.reshape(groups, outputs, -1, inputs).split(count)
    biases = [None] * len(blocks) if bias is None else bias.split(count * outputs)
    for rows, block, shift in zip(features.split(count * inputs, dim=1), blocks, biases, strict=True):
        diagonal = block.movedim(0, -1).diag_embed(dim1=0, dim2=3)  # [groups, out, offsets, groups, in]
        yield rows, diagonal.reshape(-1, *size, rows.shape[1]), shift

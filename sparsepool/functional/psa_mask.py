"""The point-wise spatial attention mask of PSANet."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsepool.checks import check_choice, check_floats
from sparsepool.kernels import psa_mask as kernels
from sparsepool.kernels.backends import serves
from sparsepool.kernels.eager import eager
from sparsepool.rules.geometry import per_axis


@eager
def psa_mask(x: Tensor, mode: str, mask_size: int | Sequence[int]) -> Tensor:
    """Turn a mask centred on each position into attention between all positions of the map.

    Mask cell (i, j) at position p = (h, w) points to q = (h + i - (hm - 1) // 2, w + j - (wm - 1) // 2).
    Where q is inside the map, "collect" writes `out[n, flat(q), p] = x[n, i * wm + j, p]`, and "distribute"
    writes the same to `out[n, flat(p), q]`. All else is 0.

    Args:
        x: `[N, hm * wm, H, W]`.
        mask_size: (hm, wm), or one number for both.

    Returns:
        `[N, H * W, H, W]`.
    """
    check_floats("x", x)
    mode, mask_size = check_options(mode, mask_size)
    cells = mask_size[0] * mask_size[1]
    if x.ndim != 4 or x.shape[1] != cells:
        raise ValueError(
            f"x has shape {list(x.shape)}; expected [N, {cells}, H, W] for a mask_size of {mask_size}."
        )
    if serves(x):
        return _PSAMask.apply(x, mode == "distribute", mask_size, False)
    return kernels.portable(x, mode == "distribute", mask_size)


def check_options(mode: Any, mask_size: Any) -> tuple[str, tuple[int, int]]:
    height, width = per_axis("mask_size", mask_size, 2, 1, 2**30)
    return check_choice("mode", mode, ("collect", "distribute")), (height, width)


class _PSAMask(torch.autograd.Function):
    """Each direction is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, distribute: bool, mask_size: tuple[int, int], backward: bool) -> Tensor:
        ctx.way_back = distribute, mask_size, not backward
        return kernels.move(x, distribute, mask_size, backward)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _PSAMask.apply(grad, *ctx.way_back), None, None, None

"""The point-wise spatial attention mask of PSANet."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sparsepool.checks import check_choice, check_floats
from sparsepool.functional.derivatives import derivative
from sparsepool.kernels import psa_mask as ops
from sparsepool.rules.geometry import per_axis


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
    return ops.psa_mask(x, mode == "distribute", mask_size)


def check_options(mode: Any, mask_size: Any) -> tuple[str, tuple[int, int]]:
    height, width = per_axis("mask_size", mask_size, 2, 1, 2**30)
    return check_choice("mode", mode, ("collect", "distribute")), (height, width)


@derivative(ops.psa_mask, keep=lambda _, x, *others: others)
def _(
    grad: Tensor, needs: Sequence[bool], distribute: bool, size: tuple[int, int], backward: bool
) -> tuple[Tensor]:
    """Each direction is the other's gradient."""
    return (ops.psa_mask(grad, distribute, size, not backward),)

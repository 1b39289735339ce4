"""The point-wise spatial attention mask: its kernel, and its portable twin, which autograd differentiates."""

import torch
from torch import Tensor

from sparsepool.kernels.backends import kernels_on


def move(source: Tensor, distribute: bool, mask_size: tuple[int, int], backward: bool) -> Tensor:
    """From masks to attention, or with `backward` from its gradient to theirs."""
    batch, _, height, width = source.shape
    out = source.new_empty(batch, mask_size[0] * mask_size[1] if backward else height * width, height, width)
    if out.numel():
        sizes = batch, height, width, *mask_size
        kernels_on(source).psa_mask(source.contiguous(), source.dtype, *sizes, distribute, backward, out)
    return out


def portable(x: Tensor, distribute: bool, mask_size: tuple[int, int]) -> Tensor:
    batch, _, height, width = x.shape
    positions = height * width

    def cells(extent: int, size: int) -> tuple[Tensor, Tensor]:
        """Along one axis, as [q, p]: the mask cell by which p points to q, and whether there is one."""
        steps = torch.arange(extent, device=x.device)
        cell = steps[:, None] - steps + (size - 1) // 2
        return cell.clamp(0, size - 1), (cell >= 0) & (cell < size)

    (i, has_i), (j, has_j) = cells(height, mask_size[0]), cells(width, mask_size[1])
    cell = (i[:, None, :, None] * mask_size[1] + j[:, None, :]).reshape(positions, positions)
    linked = (has_i[:, None, :, None] & has_j[:, None, :]).reshape(positions, positions)
    collected = x.flatten(2).gather(1, cell.expand(batch, -1, -1)).where(linked, 0)
    return (collected.mT.contiguous() if distribute else collected).view(batch, positions, height, width)

"""The point-wise spatial attention mask: its kernel, and its twin."""

import torch
from torch import Tensor

from sparsepool.kernels.backends import kernels_on
from sparsepool.kernels.operators import operator
from sparsepool.kernels.tables import Axes


def _room(x: Tensor, distribute: bool, mask_size: Axes, backward: bool) -> Tensor:
    batch, _, height, width = x.shape
    return x.new_empty((batch, mask_size[0] * mask_size[1] if backward else height * width, height, width))


def _twin(x: Tensor, distribute: bool, mask_size: Axes, backward: bool) -> Tensor:
    batch, _, height, width = x.shape

    def sources(extent: int, size: int) -> tuple[Tensor, Tensor]:
        """Along one axis, for position p: the mask cell that points to each q, or with `backward` the q that
        each cell points to. And whether there is one."""
        places, centre = torch.arange(extent, device=x.device), (size - 1) // 2
        if backward:
            source, limit = torch.arange(size, device=x.device)[:, None] + places - centre, extent
        else:
            source, limit = places[:, None] - places + centre, size
        return source.clamp(0, limit - 1), (source >= 0) & (source < limit)

    (i, has_i), (j, has_j) = sources(height, mask_size[0]), sources(width, mask_size[1])
    index = (
        (i[:, None, :, None] * (width if backward else mask_size[1]) + j[:, None, :]).flatten(2).flatten(0, 1)
    )
    linked = (has_i[:, None, :, None] & has_j[:, None, :]).flatten(2).flatten(0, 1)
    rows = x.flatten(2).mT if distribute and backward else x.flatten(2)
    out = rows.gather(1, index.expand(batch, -1, -1)).where(linked, 0) if x.shape[1] else rows.new_zeros(0)
    out = out.mT if distribute and not backward and x.shape[1] else out
    return out.contiguous().view(_room(x, distribute, mask_size, backward).shape)


@operator(fake=_room, twin=_twin)
def psa_mask(x: Tensor, distribute: bool, mask_size: Axes, backward: bool = False) -> Tensor:
    """From masks to attention, or with `backward` from its gradient to theirs."""
    out = _room(x, distribute, mask_size, backward)
    if out.numel():
        kernels_on(x).psa_mask(
            from_=x.contiguous(),
            dtype=x.dtype,
            batch=x.shape[0],
            height=x.shape[2],
            width=x.shape[3],
            mask_height=mask_size[0],
            mask_width=mask_size[1],
            distribute=distribute,
            backward=backward,
            out=out,
        )
    return out

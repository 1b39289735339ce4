"""The names of a manager's site sets, and the way between MinkowskiEngine's coordinates and ours.

Its coordinates are multiples of the tensor's stride. Ours count cells, and have their axes reversed: its
kernels run first axis fastest, so this way a view of one is a weight of ours, and no layer copies it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sparsepool.kernels.tables import Axes


@dataclass(frozen=True, init=False)
class CoordinateMapKey:
    """Tensors of one manager with equal keys have the same sites in the same order."""

    stride: Axes
    tag: str

    def __init__(self, tensor_stride: Sequence[int], string_id: str = "") -> None:
        object.__setattr__(self, "stride", tuple(tensor_stride))
        object.__setattr__(self, "tag", string_id)

    def get_tensor_stride(self) -> list[int]:
        return list(self.stride)

    def get_key(self) -> tuple[list[int], str]:
        return list(self.stride), self.tag

    def get_coordinate_size(self) -> int:
        return len(self.stride) + 1

    def is_key_set(self) -> bool:
        return True


def cells_of(coordinates: Tensor, stride: Axes) -> Tensor:
    """The cell that holds each point."""
    if coordinates.is_floating_point():
        if not bool((coordinates.abs() < 2**31).all()):
            raise ValueError("coordinates must be finite and fit int32; drop the points that do not.")
        coordinates = coordinates.floor().int()
    batch, *axes = coordinates.unbind(1)
    axes = [axis if step == 1 else axis // step for axis, step in zip(axes, stride, strict=True)]
    return torch.stack([batch, *axes[::-1]], dim=1)


def coordinates_of(cells: Tensor, stride: Axes) -> Tensor:
    batch, *axes = cells.unbind(1)
    axes = [axis if step == 1 else axis * step for axis, step in zip(axes[::-1], stride, strict=True)]
    return torch.stack([batch, *axes], dim=1)

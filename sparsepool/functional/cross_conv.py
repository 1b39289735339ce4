"""Convolution with a cross-shaped kernel, as the sum of one line along each axis."""

import functools

import torch
from torch import Tensor

from sparsepool.functional.conv import convolve
from sparsepool.functional.routes import Route
from sparsepool.kernels.tables import Geometry


def lines_of(geometry: Geometry) -> list[Geometry]:
    """The lines through the centre of a window whose sizes are odd, one for each axis."""
    size, stride, padding, dilation = geometry
    axes = range(len(size))
    return [
        Geometry(
            tuple([size[axis] if axis == along else 1 for axis in axes]),
            stride,
            tuple([padding[axis] - (axis != along) * geometry.spans[axis] // 2 for axis in axes]),
            dilation,
        )
        for along in axes
    ]


def convolve_cross(
    features: Tensor, centre: Tensor, arms: list[Tensor], route: Route, bias: Tensor | None, groups: int
) -> Tensor:
    """`convolve` with the offsets of the route's window that lie on an axis.

    Args:
        centre: `[out, 1, in / groups]`.
        arms: for each axis `[out, size - 1, in / groups]`, by ascending offset.
    """
    parts: list[Tensor] = []
    for line, arm in zip(lines_of(route.geometry), arms, strict=True):
        before, after = arm.tensor_split(2, dim=1)
        weight = torch.cat([before, torch.zeros_like(centre) if parts else centre, after], dim=1)
        along = route._replace(geometry=line)
        weight = weight.unflatten(1, line.size)
        parts.append(convolve(features, weight, along, bias=None if parts else bias, groups=groups))
    return functools.reduce(torch.add, parts)

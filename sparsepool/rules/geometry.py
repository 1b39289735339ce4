"""A layer's geometry: checking its sizes, and the grid that comes out of it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch.compiler import is_dynamo_compiling

from sparsepool.checks import INT32, check_integer
from sparsepool.kernels.tables import Axes, Geometry
from sparsepool.kernels.tracing import fails, tracing

Sizes = int | Sequence[int]

MAX_DIMS = 4
MAX_OFFSETS = 32_768


def per_axis(
    name: str, sizes: Any, dims: int, least: int, most: int = INT32[-1], check: Callable = check_integer
) -> Axes:
    """An integer for each axis, from one for all or one each."""
    if isinstance(sizes, int) or not hasattr(sizes, "__len__") or getattr(sizes, "ndim", 1) == 0:
        return (check(name, sizes, least, most),) * dims
    if len(sizes) != dims:
        raise ValueError(f"{name} must be an integer or one for each of the {dims} axes, got {sizes!r}.")
    return tuple([check(name, size, least, most) for size in sizes])


def strided_geometry(
    dims: int, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> Geometry:
    size = per_axis("kernel_size", kernel_size, dims, 1)
    if math.prod(size) > MAX_OFFSETS:
        raise ValueError(f"kernel_size {size} has {math.prod(size)} offsets; the limit is {MAX_OFFSETS}.")
    return Geometry(
        size,
        per_axis("stride", stride, dims, 1),
        per_axis("padding", padding, dims, 0),
        per_axis("dilation", dilation, dims, 1),
    )


def submanifold_geometry(dims: int, kernel_size: Sizes, dilation: Sizes) -> Geometry:
    geometry = strided_geometry(dims, kernel_size, 1, 0, dilation)
    return Geometry(
        geometry.size, geometry.stride, tuple([span // 2 for span in geometry.spans]), geometry.dilation
    )


_known: dict[tuple, Geometry] = {}


def layer_geometry(build: Callable[..., Geometry], *sizes: Any) -> Geometry:
    """`build(*sizes)` for a layer, whose constructor has checked its sizes and made tuples of them.

    Checking them again takes longer than launching the kernel, and a model has only a few.
    """
    if is_dynamo_compiling():
        return build(*sizes)
    try:
        return _known.get(sizes) or _known.setdefault(sizes, build(*sizes))
    except TypeError:  # A list that was assigned later has no hash. Any other fault is raised again.
        pass
    return build(*sizes)


def output_shape(shape: Axes, geometry: Geometry, output_padding: Axes | None = None) -> Axes:
    """The dense operator's output grid: a convolution's or, given `output_padding`, a transposed one's."""
    axes = list(zip(shape, geometry.stride, geometry.padding, geometry.spans, strict=True))
    if output_padding is None:
        result = [(cells + 2 * pad - span - 1) // stride + 1 for cells, stride, pad, span in axes]
    else:
        result = [
            (cells - 1) * stride - 2 * pad + span + 1 + extra
            for (cells, stride, pad, span), extra in zip(axes, output_padding, strict=True)
        ]
    if (
        any(fails(cells >= 1) for cells in result)
        if tracing()
        else min(result) < 1 or max(result) > INT32.stop
    ):
        raise ValueError(
            f"spatial_shape {shape} under kernel_size {geometry.size}, stride {geometry.stride}, padding "
            f"{geometry.padding} and dilation {geometry.dilation} gives the output grid {tuple(result)}; "
            "each axis needs 1 to 2^31 cells."
        )
    return tuple(result)

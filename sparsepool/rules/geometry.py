"""A layer's geometry: checking its sizes, and the grid and box that come out of it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from sparsepool.checks import INT32, check_integer
from sparsepool.kernels.tables import Axes, Box, Geometry

Sizes = int | Sequence[int]

MAX_DIMS = 4
MAX_OFFSETS = 32_768


def per_axis(name: str, sizes: Any, dims: int, least: int, most: int = INT32[-1]) -> Axes:
    """An integer for each axis, from one for all or one each."""
    if not hasattr(sizes, "__len__") or getattr(sizes, "ndim", 1) == 0:
        return (check_integer(name, sizes, least, most),) * dims
    if len(sizes) != dims:
        raise ValueError(f"{name} must be an integer or one for each of the {dims} axes, got {sizes!r}.")
    return tuple(check_integer(name, size, least, most) for size in sizes)


def _remembered(build: Callable[..., Geometry]) -> Callable[..., Geometry]:
    """Checking a geometry takes longer than launching its kernel, and a model has only a few."""
    cached = functools.lru_cache(maxsize=1024)(build)

    @functools.wraps(build)
    def geometry(*sizes: Any) -> Geometry:
        try:
            return cached(*sizes)
        except TypeError:  # A list has no hash. Any other fault is raised again.
            pass
        return build(*sizes)

    return geometry


@_remembered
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


@_remembered
def submanifold_geometry(dims: int, kernel_size: Sizes, dilation: Sizes) -> Geometry:
    geometry = strided_geometry(dims, kernel_size, 1, 0, dilation)
    return geometry._replace(padding=tuple(span // 2 for span in spans(geometry)))


def spans(geometry: Geometry) -> Axes:
    """How far the last offset lies from the first."""
    return tuple((size - 1) * step for size, step in zip(geometry.size, geometry.dilation, strict=True))


@functools.lru_cache(maxsize=256)
def is_centred(geometry: Geometry) -> bool:
    """Whether the offsets, read backwards, are their own opposites."""
    return set(geometry.stride) == {1} and spans(geometry) == tuple(2 * pad for pad in geometry.padding)


def output_shape(shape: Axes, geometry: Geometry, output_padding: Axes | None = None) -> Axes:
    """The dense operator's output grid: a convolution's or, given `output_padding`, a transposed one's."""
    axes = list(zip(shape, geometry.stride, geometry.padding, spans(geometry), strict=True))
    if output_padding is None:
        result = tuple((cells + 2 * pad - span - 1) // stride + 1 for cells, stride, pad, span in axes)
    else:
        result = tuple(
            (cells - 1) * stride - 2 * pad + span + 1 + extra
            for (cells, stride, pad, span), extra in zip(axes, output_padding, strict=True)
        )
    if not all(1 <= cells <= INT32.stop for cells in result):
        raise ValueError(
            f"spatial_shape {shape} under kernel_size {geometry.size}, stride {geometry.stride}, padding "
            f"{geometry.padding} and dilation {geometry.dilation} gives the output grid {result}; "
            "each axis needs 1 to 2^31 cells."
        )
    return result


def check_box(name: str, box: Box) -> None:
    high = box.high
    if min(box.low) < INT32.start or max(high) >= INT32.stop:
        raise ValueError(f"{name} run from {box.low} to {high}, but must fit int32.")
    if box.cells >= 2**62:
        raise ValueError(
            f"{name} run from {box.low} to {high}, a box of {box.cells} cells; the limit is 2^62."
        )


def output_box(box: Box, geometry: Geometry, transposed: bool, limits: Sequence[int | None]) -> Box:
    """A box around all that the sites in `box` reach. An axis with a limit is cut to `[0, limit)`."""
    (least, *firsts), (greatest, *lasts) = box.low, box.high
    lows, highs = [least], [greatest]
    axes = zip(firsts, lasts, geometry.stride, geometry.padding, spans(geometry), limits, strict=True)
    for first, last, stride, pad, span, limit in axes:
        if transposed:
            low, high = first * stride - pad, last * stride - pad + span
        else:
            low, high = -((span - pad - first) // stride), (last + pad) // stride
        if limit is not None:
            low, high = max(low, 0), min(high, limit - 1)
        lows.append(low)
        highs.append(high)
    return Box.between(lows, highs)

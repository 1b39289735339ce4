"""The part of spconv's low-level module that models use: the sizes of output grids."""

from collections.abc import Sequence

from sparsepool.compat.spconv.core import ConvAlgo
from sparsepool.rules.geometry import Sizes, output_shape, per_axis, strided_geometry

__all__ = ["ConvAlgo", "get_conv_output_size", "get_deconv_output_size"]


def get_conv_output_size(
    input_size: Sequence[int], kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> list[int]:
    geometry = strided_geometry(len(input_size), kernel_size, stride, padding, dilation)
    return list(output_shape(tuple(input_size), geometry))


def get_deconv_output_size(
    input_size: Sequence[int],
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    output_padding: Sizes,
) -> list[int]:
    """As in spconv, `dilation` has no effect."""
    dims = len(input_size)
    geometry = strided_geometry(dims, kernel_size, stride, padding, 1)
    return list(
        output_shape(tuple(input_size), geometry, per_axis("output_padding", output_padding, dims, 0))
    )

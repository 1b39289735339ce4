"""Where each kind of layer leads: its output sites, and the way back up from there."""

from typing import NamedTuple

from sparsepool.kernels.tables import Axes, Geometry
from sparsepool.rules.geometry import Sizes, per_axis
from sparsepool.rules.sites import Sites, Step
from sparsepool.tensor import SparseTensor, check_sparse


class Route(NamedTuple):
    """Any two lists of sites will do, as long as both are `current`."""

    inputs: Sites
    outputs: Sites
    geometry: Geometry
    transposed: bool = False  # Whether the inputs are the coarse sites.
    steps: tuple[Step, ...] = ()  # Of the output.


def submanifold_route(x: SparseTensor, geometry: Geometry) -> Route:
    sites = x._sites.current()
    return Route(sites, sites, geometry, False, x._steps)


def strided_route(x: SparseTensor, geometry: Geometry) -> Route:
    fine = x._sites.current()
    steps = (*x._steps, Step(geometry, fine)) if max(geometry.stride) > 1 else x._steps
    return Route(fine, fine.reached(geometry), geometry, False, steps)


def inverse_route(x: SparseTensor, kernel_size: Axes | None = None) -> Route:
    """Back over the last strided layer, whose kernel must be of `kernel_size` if that is given."""
    if not x._steps:
        raise ValueError(
            "x has no strided layer left to undo. An inverse layer follows a convolution or pool with a "
            "stride above 1; to make new sites, use a transposed convolution."
        )
    geometry, fine = x._steps[-1]
    if kernel_size is not None and kernel_size != geometry.size:
        raise ValueError(
            f"kernel_size is {tuple(kernel_size)}; expected {geometry.size}, as in the layer to undo."
        )
    return Route(x._sites.current(), fine.current(), geometry, True, x._steps[:-1])


def transposed_route(
    x: SparseTensor, geometry: Geometry, output_padding: Sizes, target: SparseTensor | None
) -> Route:
    coarse, extra = x._sites.current(), check_output_padding(output_padding, geometry)
    if target is None:
        return Route(coarse, coarse.reached(geometry, extra), geometry, True)
    check_sparse("target", target)
    fine = target._sites
    if fine.dims != coarse.dims or fine.coords.device != coarse.coords.device:
        raise ValueError(
            f"target has {fine.dims} axes on {fine.coords.device}; "
            f"expected {coarse.dims} on {coarse.coords.device}, as x has."
        )
    return Route(coarse, fine.current(), geometry, True, target._steps)


def check_output_padding(output_padding: Sizes, geometry: Geometry) -> Axes:
    _, stride, _, dilation = geometry
    extra = per_axis("output_padding", output_padding, len(stride), 0)
    if any(cells >= max(limits) for cells, *limits in zip(extra, stride, dilation, strict=True)):
        raise ValueError(
            f"output_padding is {extra}; expected less than stride {stride} or dilation {dilation}."
        )
    return extra

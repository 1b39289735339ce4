"""Where each kind of layer leads: its output sites, its links, and the way back up from there."""

from typing import NamedTuple

from sparsepool.rules.geometry import Sizes, per_axis, strided_geometry, submanifold_geometry
from sparsepool.rules.links import Links
from sparsepool.rules.sites import Sites, Step
from sparsepool.tensor import SparseTensor, check_sparse


class Route(NamedTuple):
    links: Links
    transposed: bool  # Whether it runs from the coarse end of the links to the fine.
    sites: Sites
    steps: tuple[Step, ...]


def submanifold_route(x: SparseTensor, kernel_size: Sizes, dilation: Sizes) -> Route:
    sites = x._sites
    return Route(
        sites.links(sites, submanifold_geometry(sites.dims, kernel_size, dilation)), False, sites, x._steps
    )


def strided_route(
    x: SparseTensor, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> Route:
    fine = x._sites
    geometry = strided_geometry(fine.dims, kernel_size, stride, padding, dilation)
    coarse = fine.reached(geometry)
    steps = (*x._steps, Step(geometry, fine)) if max(geometry.stride) > 1 else x._steps
    return Route(coarse.links(fine, geometry), False, coarse, steps)


def inverse_route(x: SparseTensor, kernel_size: tuple[int, ...] | None = None) -> Route:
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
    return Route(x._sites.links(fine, geometry), True, fine, x._steps[:-1])


def transposed_route(
    x: SparseTensor,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    dilation: Sizes,
    target: SparseTensor | None,
) -> Route:
    coarse = x._sites
    geometry = strided_geometry(coarse.dims, kernel_size, stride, padding, dilation)
    extra = check_output_padding(output_padding, geometry.stride, geometry.dilation)
    if target is None:
        fine = coarse.reached(geometry, extra)
        return Route(coarse.links(fine, geometry), True, fine, ())
    check_sparse("target", target)
    if (target._sites.dims, target.coords.device) != (coarse.dims, x.coords.device):
        raise ValueError(
            f"target has {target._sites.dims} axes on {target.coords.device}; "
            f"expected {coarse.dims} on {x.coords.device}, as x has."
        )
    return Route(coarse.links(target._sites, geometry), True, target._sites, target._steps)


def check_output_padding(
    output_padding: Sizes, stride: tuple[int, ...], dilation: tuple[int, ...]
) -> tuple[int, ...]:
    extra = per_axis("output_padding", output_padding, len(stride), 0)
    if any(map(int.__ge__, extra, map(max, stride, dilation))):
        raise ValueError(
            f"output_padding is {extra}; expected less than stride {stride} or dilation {dilation}."
        )
    return extra

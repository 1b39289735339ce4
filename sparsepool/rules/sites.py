"""Active sites on their grid, and all that is built from them."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

from torch import Tensor

from sparsepool.checks import INT32, check_integer
from sparsepool.kernels.cache import Cache
from sparsepool.kernels.tables import Axes, Box, Geometry
from sparsepool.rules.geometry import check_box, output_box, output_shape, per_axis
from sparsepool.rules.links import Links
from sparsepool.rules.site_list import SiteList, copy_coords

# Past so many candidates a site, it is cheaper to spread the sites along one axis at a time.
_MOST_CANDIDATES = 16


class Sites:
    """Caches tables by geometry. Sites refer only to sites made from them, so there are no cycles."""

    __slots__ = ("_links", "batch_size", "cache", "dims", "list", "spatial_shape")

    def __init__(self, sites: SiteList, spatial_shape: Axes | None, batch_size: int) -> None:
        self.list, self.spatial_shape, self.batch_size = sites, spatial_shape, batch_size
        self.dims = sites.coords.shape[1] - 1
        self.cache = Cache(sites.coords)
        self._links: dict[tuple[SiteList, Geometry], Links] = {}

    @property
    def coords(self) -> Tensor:
        return self.list.coords

    def links(self, fine: "Sites", geometry: Geometry) -> Links:
        """The links that have these as their coarse sites."""
        key = (fine.list, geometry)
        return self._links.get(key) or self._links.setdefault(key, Links(fine.list, self.list, geometry))

    def reached(self, geometry: Geometry, output_padding: Axes | None = None) -> "Sites":
        """The output sites of a convolution or, given `output_padding`, of a transposed one."""
        return self.cache.get((geometry, output_padding), self._reach, geometry, output_padding)[0]

    def _reach(self, geometry: Geometry, output_padding: Axes | None) -> tuple["Sites", Tensor]:
        transposed = output_padding is not None
        shape = self.spatial_shape and output_shape(self.spatial_shape, geometry, output_padding)
        sites = self.list
        for part, limits in _passes(geometry, transposed, shape):
            box = output_box(sites.box(), part, transposed, limits) if sites.rows else None
            if box and box.cells:
                check_box("the output sites", box)
                coords = sites.builder.reach(sites.coords, part, transposed, box, sites.settled)
            else:
                coords, box = sites.coords[:0], None
            sites = SiteList(coords, in_order=True, box=box, builder=sites.builder)
            sites.settled = part.most_reached(transposed) == 1  # Else they are a copy, made after the read.
        return Sites(sites, shape, self.batch_size), sites.coords

    def unbounded(self) -> "Sites":
        """The same sites on a grid without edges."""
        if self.spatial_shape is None:
            return self
        return self.cache.get("unbounded", Sites, self.list, None, self.batch_size)

    def check_inside(self) -> None:
        """For code that indexes by coordinates: sites that were taken on trust are checked now."""
        if self.list.rows:
            _check_inside(self.list.box(), self.spatial_shape, self.batch_size)

    def __reduce__(self) -> tuple:
        return Sites, (self.list, self.spatial_shape, self.batch_size)


class Step(NamedTuple):
    """A strided layer that has not been undone: its geometry and its input sites."""

    geometry: Geometry
    sites: Sites


@functools.lru_cache(maxsize=1024)
def _passes(
    geometry: Geometry, transposed: bool, shape: Axes | None
) -> list[tuple[Geometry, Sequence[int | None]]]:
    """Geometries that reach, one after another, what `geometry` does, each with the limits of its axes."""
    dims = len(geometry.size)
    limits = shape or (None,) * dims
    if geometry.most_reached(transposed) <= _MOST_CANDIDATES:
        return [(geometry, limits)]

    def along(axis: int, values: Sequence, neutral: int | None) -> tuple:
        return tuple(values[i] if i == axis else neutral for i in range(dims))

    return [
        (Geometry(*map(along, [axis] * 4, geometry, (1, 1, 0, 1))), along(axis, limits, None))
        for axis in range(dims)
    ]


def _check_grid(
    dims: int, spatial_shape: Sequence[int] | None, batch_size: int | None
) -> tuple[Axes | None, int | None]:
    return (
        None if spatial_shape is None else per_axis("spatial_shape", spatial_shape, dims, 1, INT32.stop),
        None if batch_size is None else check_integer("batch_size", batch_size, 1),
    )


def _check_inside(box: Box, spatial_shape: Axes | None, batch_size: int | None) -> int:
    """Check that the sites in `box` lie on the grid, and return the batch size."""
    high = box.high
    if box.low[0] < 0 or high[0] >= (batch_size or INT32[-1]):
        expected = f"0 to {batch_size - 1} for batch_size {batch_size}" if batch_size else f"0 to {INT32[-2]}"
        raise ValueError(f"coords has batch indices from {box.low[0]} to {high[0]}; expected {expected}.")
    if spatial_shape and (min(box.low[1:]) < 0 or any(map(int.__ge__, high[1:], spatial_shape))):
        raise ValueError(
            f"coords run from {box.low[1:]} to {high[1:]}, outside spatial_shape {spatial_shape}. "
            "Shift the sites, or leave spatial_shape out for a grid without edges."
        )
    return batch_size or high[0] + 1


def _repeats_error(sites: SiteList, repeats: int) -> ValueError:
    coords, order = sites.sorted()
    assert order is not None
    first = int((coords[1:] == coords[:-1]).all(1).nonzero()[0])
    return ValueError(
        f"coords has {repeats} repeated sites, the first at rows {order[first]} and {order[first + 1]}: "
        f"{tuple(coords[first].tolist())}. "
        "Merge them with sparsepool.coalesce, or build the tensor with sparsepool.voxelize."
    )


def make_sites(
    coords: Tensor,
    spatial_shape: Sequence[int] | None = None,
    batch_size: int | None = None,
    *,
    check: bool = True,
    allow_repeats: bool = False,
    builder: ModuleType | None = None,
) -> Sites:
    """Sites from a copy of a user's coordinates, checked with one host read."""
    copy = copy_coords(coords)
    shape, batch_size = _check_grid(copy.shape[1] - 1, spatial_shape, batch_size)
    sites = SiteList(copy, builder=builder)
    if sites.rows and (check or batch_size is None):
        box, repeats = sites.survey(coords)
        batch_size = _check_inside(box, shape, batch_size)
        if repeats and not allow_repeats:
            raise _repeats_error(sites, repeats)
    return Sites(sites, shape, batch_size or 1)

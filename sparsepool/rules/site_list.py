"""A list of coordinates, and what sorting it tells."""

from types import ModuleType

import torch
from torch import Tensor

from sparsepool.checks import INT32, check_tensor
from sparsepool.kernels import rules, rules_numpy
from sparsepool.kernels.backends import serves_device
from sparsepool.kernels.cache import Cache
from sparsepool.kernels.tables import Box, Sorted
from sparsepool.rules.geometry import MAX_DIMS, check_box


def check_coords(coords: Tensor) -> None:
    check_tensor("coords", coords)
    if coords.is_floating_point() or coords.is_complex() or coords.dtype == torch.bool:
        raise TypeError(f"coords must be integers, got {coords.dtype}. For points, use sparsepool.voxelize.")
    if coords.dim() != 2 or not 2 <= coords.shape[1] <= 1 + MAX_DIMS or coords.shape[0] >= 2**31:
        raise ValueError(
            f"coords must be [N, 1 + D]: under 2^31 rows of a batch index and 1 to {MAX_DIMS} axes. "
            f"Got {list(coords.shape)}."
        )


def copy_coords(coords: Tensor) -> Tensor:
    """A contiguous int32 copy. Wider values must be checked apart, with `survey`."""
    check_coords(coords)
    return coords.to(torch.int32, copy=True, memory_format=torch.contiguous_format)


class SiteList:
    """Coordinates in their row order. They are sorted when first needed, and refer to no other sites."""

    __slots__ = ("_box", "_cache", "_in_order", "builder", "coords", "rows", "settled")

    def __init__(
        self,
        coords: Tensor,
        *,
        in_order: bool = False,
        box: Box | None = None,
        builder: ModuleType | None = None,
    ) -> None:
        """Takes over `coords`, contiguous int32. They lie in `box`, if that is given."""
        self.coords = coords
        self.rows = coords.shape[0]
        self.builder = builder or (rules if serves_device(coords) else rules_numpy)
        self._in_order = Sorted(coords, None) if in_order or not self.rows else None
        self._box = box
        self.settled = False  # Whether a host read has shown that the coordinates are written.
        self._cache = Cache(coords)

    def _sort(self) -> tuple[Sorted, Tensor]:
        return self._cache.get(None, self.builder.sort_sites, self.coords)

    def sorted(self) -> Sorted:
        return self._in_order or self._sort()[0]

    def survey(self, source: Tensor | None = None) -> tuple[Box, int]:
        """The bounding box and the number of repeats, in one host read. There must be rows.

        `source` is what `copy_coords` copied. If the copy lost anything, this raises.
        """
        report = self._sort()[1]
        if source is not None and source.dtype != torch.int32:
            # Through float, since torch cannot compare its unsigned types.
            lost = (source.float() - self.coords).abs().max() > INT32.stop
            *values, overflowed = torch.cat([report, lost[None].to(report)]).tolist()
            if overflowed:
                raise ValueError(f"coords must fit int32, got values up to {source.float().abs().max():.4g}.")
        else:
            values = report.tolist()
        width = self.coords.shape[1]
        box = Box.between(values[:width], values[width:-1])
        check_box("coords", box)
        self._box, self.settled = box, True
        return box, values[-1]

    def box(self) -> Box:
        return self._box or self.survey()[0]

    def moved(self, coords: Tensor) -> "SiteList":
        """The same list, held in another tensor."""
        return _restore(coords, *self._facts())

    def _facts(self) -> tuple[bool, Box | None]:
        return self._in_order is not None, self._box

    def __reduce__(self) -> tuple:
        return _restore, (self.coords, *self._facts())


def _restore(coords: Tensor, in_order: bool, box: Box | None) -> SiteList:
    return SiteList(coords, in_order=in_order, box=box)

"""spconv's indices, which a model may edit at any time, and the checked sites that the layers read."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsepool.kernels.internals import writes_to
from sparsepool.kernels.tracing import tracing
from sparsepool.rules.sites import Sites, make_sites


def _is_on(sites: Sites | None, spatial_shape: Sequence[int] | None, batch_size: int) -> bool:
    shape = None if spatial_shape is None else tuple(spatial_shape)
    return sites is not None and sites.spatial_shape == shape and sites.batch_size == batch_size


def _equals(sites: Sites, tensor: Tensor) -> bool:
    return sites.coords.device == tensor.device and torch.equal(sites.coords, tensor)


class Indices:
    """One tensor of indices with the sites last made from it, shared by all sparse tensors that have them.

    The sites are a copy, so their tables are never stale. A layer's output starts as sites alone, and most
    models never ask for more. Once a tensor is out, it is compared with the sites before each use. On a GPU
    that would wait for the device, so it is skipped while nobody has asked for the tensor and torch has
    counted no write to it. A traced program cannot compare, so it makes new sites from a tensor that is out.
    """

    def __init__(self, tensor: Any, sites: Sites | None = None) -> None:
        """`tensor` is None for a layer's output, and else whatever the user gave."""
        self._tensor, self._sites = tensor, sites
        self._writes: int | None = None  # To the tensor, when it last equalled the sites.

    def tensor(self) -> Tensor:
        if self._tensor is None and self._sites is not None:
            if tracing():
                self._tensor = self._sites.coords.clone()
            else:
                with torch.inference_mode(False):  # Or torch would not count the writes.
                    self._tensor = self._sites.coords.clone()
        self._writes = None
        return self._tensor

    def of(self, sites: Sites) -> "Indices":
        """For an output on `sites`: these same indices if they still equal them, else new ones."""
        return self if not tracing() and self._hold(sites) else Indices(None, sites)

    def _hold(self, sites: Sites) -> bool:
        tensor = self._tensor
        if sites is not self._sites:
            return False
        if tensor is None or (self._writes is not None and self._writes == writes_to(tensor)):
            return True
        if unchanged := _equals(sites, tensor):
            self._keep(sites, tensor)
        return unchanged

    def _keep(self, sites: Sites, tensor: Tensor) -> None:
        self._sites = sites
        self._writes = None if tensor.is_cpu or tensor.is_inference() else writes_to(tensor)

    def read(
        self, spatial_shape: Sequence[int] | None, batch_size: int, likely: Sites | None = None
    ) -> Sites:
        """The indices as they are now, checked. If they equal `likely`, its tables serve again."""
        sites, traced = self._sites, tracing()
        may_hold = sites is not None and (self._tensor is None or not traced)
        if sites is not None and may_hold and _is_on(sites, spatial_shape, batch_size) and self._hold(sites):
            return sites.current()
        tensor = self.tensor() if self._tensor is None else self._tensor
        if not isinstance(tensor, Tensor) or tensor.is_floating_point():
            found = getattr(tensor, "dtype", f"a {type(tensor).__name__}")
            raise TypeError(f"indices is {found}; expected a torch tensor of integers.")
        if traced:
            return make_sites(tensor, spatial_shape, batch_size, allow_repeats=True)
        if not (likely and _is_on(likely, spatial_shape, batch_size) and _equals(likely, tensor)):
            likely = make_sites(tensor, spatial_shape, batch_size, allow_repeats=True)
        self._keep(likely, tensor)
        return likely.current()

    def __reduce__(self) -> tuple:
        return Indices, (self._tensor, self._sites)  # A copy of the tensor counts its writes afresh.

"""spconv's indices, which a model may edit at any time, and the checked sites that the layers read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsepool.rules.sites import Sites, make_sites


class Snapshot(NamedTuple):
    """Indices as a layer found them. The tables are cached on this copy, so they are never stale."""

    sites: Sites
    repeats: int = 0  # The rows whose site an earlier row has too.

    def is_on(self, spatial_shape: Sequence[int] | None, batch_size: int) -> bool:
        shape = None if spatial_shape is None else tuple(spatial_shape)
        return self.sites.spatial_shape == shape and self.sites.batch_size == batch_size

    def equals(self, coords: Tensor) -> bool:
        own = self.sites.coords
        return own is coords or (own.device == coords.device and torch.equal(own, coords))


def _take_snapshot(indices: Tensor, spatial_shape: Sequence[int] | None, batch_size: int) -> Snapshot:
    sites = make_sites(indices, spatial_shape, batch_size, check=False)
    repeats = sites.list.survey(indices)[1] if sites.list.rows else 0
    sites.check_inside()
    return Snapshot(sites, repeats)


class Indices:
    """One tensor of indices with its last snapshot, shared by all sparse tensors that have those indices.

    A layer's output starts as a snapshot alone, and most models never ask for more. Once a tensor is out, it
    is compared with the snapshot before each use. On a GPU that would wait for the device, so it is skipped
    while nobody has asked for the tensor and torch has counted no write to it.
    """

    __slots__ = ("_snapshot", "_tensor", "_version")

    def __init__(self, tensor: Any, snapshot: Snapshot | None = None) -> None:
        """`tensor` is None for a layer's output, and else whatever the user gave."""
        self._tensor, self._snapshot = tensor, snapshot
        self._version: int | None = None  # The tensor's, when it last equalled the snapshot.

    def tensor(self) -> Tensor:
        if self._tensor is None and self._snapshot:
            with torch.inference_mode(False):  # Or torch would not count the writes.
                self._tensor = self._snapshot.sites.coords.clone()
        self._version = None
        return self._tensor

    def hold(self, snapshot: Snapshot) -> bool:
        """Whether the indices equal `snapshot` now, and it is their last."""
        tensor = self._tensor
        if snapshot is not self._snapshot:
            return False
        if tensor is None or (self._version is not None and self._version == tensor._version):
            return True
        if unchanged := snapshot.equals(tensor):
            self._keep(snapshot, tensor)
        return unchanged

    def _keep(self, snapshot: Snapshot, tensor: Tensor) -> None:
        self._snapshot = snapshot
        self._version = None if tensor.is_cpu or tensor.is_inference() else tensor._version

    def read(
        self, spatial_shape: Sequence[int] | None, batch_size: int, likely: Snapshot | None = None
    ) -> Snapshot:
        """The indices as they are now, checked. If they equal `likely`, its tables serve again."""
        snapshot = self._snapshot
        if snapshot and snapshot.is_on(spatial_shape, batch_size) and self.hold(snapshot):
            return snapshot
        tensor = self.tensor()
        if not isinstance(tensor, Tensor) or tensor.is_floating_point():
            found = getattr(tensor, "dtype", f"a {type(tensor).__name__}")
            raise TypeError(f"indices is {found}; expected a torch tensor of integers.")
        if not (likely and likely.is_on(spatial_shape, batch_size) and likely.equals(tensor)):
            likely = _take_snapshot(tensor, spatial_shape, batch_size)
        self._keep(likely, tensor)
        return likely

    def __reduce__(self) -> tuple:
        return Indices, (self._tensor, self._snapshot)  # A copy of the tensor counts its writes afresh.

"""SparseConvNet's tensor, and the site sets that the tensors of one input share."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsepool.compat._points import Points
from sparsepool.functional.routes import Route
from sparsepool.kernels.padding import shown
from sparsepool.kernels.tables import Axes, Geometry
from sparsepool.rules.sites import Sites
from sparsepool.tensor import Parts, SparseTensor, check_features, on_sites


def _axes(sizes: Any) -> Axes:
    return tuple(sizes.tolist() if isinstance(sizes, Tensor) else sizes)


class Metadata:
    """One site set for each spatial size. An input layer starts it."""

    _points: Points  # Of the input.
    _input_size: Axes
    _input_mode: int
    _is_point: Tensor | None = None  # For a `BLInputLayer`, which of `[B, L]` are no padding.

    def __init__(self, dimension: int) -> None:
        self.dimension = dimension
        self._sets: dict[Axes, Sites] = {}

    def _sites(self, spatial_size: Any) -> Sites:
        sites = self._sets.get(size := _axes(spatial_size))
        if sites is None:
            raise ValueError(
                f"there are no sites of spatial_size {list(size)}, only of {list(map(list, self._sets))}. "
                "A Deconvolution or UnPooling returns to the size of an earlier layer's input."
            )
        return sites.current()

    def _down(self, fine: Sites, geometry: Geometry) -> Route:
        """To every site reached, which then are the sites of their size."""
        assert fine.spatial_shape is not None
        axes = zip(fine.spatial_shape, geometry.size, geometry.stride, strict=True)
        if any((cells - size) % stride for cells, size, stride in axes):
            raise ValueError(
                f"a window of {list(geometry.size)} at stride {list(geometry.stride)} does not tile the "
                f"spatial_size {list(fine.spatial_shape)}. input_spatial_size() gives one that fits."
            )
        reached = fine.reached(geometry)
        coarse = self._sets.setdefault(_axes(reached.spatial_shape), reached)
        if coarse is not reached and not torch.equal(coarse.coords, reached.coords):
            if max(geometry.size) == max(geometry.stride) == 1:  # The same sites, but sorted.
                return Route(fine, fine, geometry)
            raise ValueError(
                f"an earlier layer made other sites of spatial_size {list(_axes(coarse.spatial_shape))}, and "
                "an input has one set for each size. Give both layers the same window and stride."
            )
        return Route(fine, coarse, geometry)

    def getSpatialLocations(self, spatial_size: Any) -> Tensor:
        """int64 `[N, D + 1]` on the CPU, with the batch index last."""
        return self._sites(spatial_size).coords.roll(-1, 1).to("cpu", torch.int64)

    def getBatchSize(self, spatial_size: Any) -> int:
        return self._sites(spatial_size).batch_size


# A dataclass, because DistributedDataParallel looks for tensors inside those and inside no other class.
@dataclass(eq=False)
class SparseConvNetTensor:
    """Features `[N, C]` on the sites that `metadata` has for `spatial_size`. Each part may be assigned."""

    features: Any = None
    metadata: Any = None
    spatial_size: Any = None

    def _like(self, features: Tensor) -> "SparseConvNetTensor":
        return SparseConvNetTensor(features, self.metadata, self.spatial_size)

    def _parts(self) -> Parts:
        metadata, own = self.metadata, _checked(self, self.metadata.dimension)._sites
        others = [metadata._sites(size) for size in metadata._sets if size != own.spatial_shape]
        return Parts(self.features, (own, *others), None, owner=metadata)

    @staticmethod
    def _from_parts(parts: Parts) -> "SparseConvNetTensor":
        own = parts.sites[0]
        metadata = parts.owner or Metadata(own.dims)
        for sites in parts.sites:
            metadata._sets.setdefault(_axes(sites.spatial_shape), sites)
        return SparseConvNetTensor(
            parts.features, metadata, torch.tensor(shown(own.spatial_shape), device="cpu")
        )

    def get_spatial_locations(self, spatial_size: Any = None) -> Tensor:
        return self.metadata.getSpatialLocations(self.spatial_size if spatial_size is None else spatial_size)

    def batch_size(self) -> int:
        return self.metadata.getBatchSize(self.spatial_size)

    def to(self, device: Any) -> "SparseConvNetTensor":
        self.features = self.features.to(device)
        return self

    def cuda(self) -> "SparseConvNetTensor":
        return self.to("cuda")

    def cpu(self) -> "SparseConvNetTensor":
        return self.to("cpu")

    def type(self, t: Any = None) -> Any:
        if t is None:
            return self.features.type()
        self.features = self.features.type(t)
        return self

    def detach(self) -> "SparseConvNetTensor":
        return self._like(self.features.detach())

    @property
    def requires_grad(self) -> bool:
        return self.features.requires_grad


def _check(input: Any) -> SparseConvNetTensor:
    if not isinstance(input, SparseConvNetTensor):
        raise TypeError(f"input is a {type(input).__name__}; expected the output of an InputLayer.")
    return input


def _checked(input: Any, dimension: int) -> SparseTensor:
    """What `input` holds now, once its parts are seen to agree. Its sites follow its features' device."""
    sites = _check(input).metadata._sites(input.spatial_size)
    if sites.dims != dimension:
        raise ValueError(f"the layer has dimension={dimension}, but its input has {sites.dims} axes.")
    if isinstance(input.features, Tensor) and input.features.device != sites.coords.device:
        sets, device = input.metadata._sets, input.features.device
        sets.update({size: each.on(each.coords.to(device)) for size, each in sets.items()})
        sites = sets[sites.spatial_shape]
    check_features(input.features, sites.coords)
    return on_sites(input.features, sites)

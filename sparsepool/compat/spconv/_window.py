"""What convolutions and pools share: a window's sizes, a key, and the step onto new sites."""

from typing import Any

import torch
from torch import Tensor

from sparsepool.checks import check_integer
from sparsepool.compat.spconv._indices import Indices
from sparsepool.compat.spconv.core import ConvAlgo, IndiceData, SparseConvTensor
from sparsepool.compat.spconv.modules import SparseModule
from sparsepool.functional.routes import Route
from sparsepool.kernels.tables import Geometry
from sparsepool.rules.geometry import MAX_DIMS, Sizes, layer_geometry, strided_geometry
from sparsepool.rules.sites import Sites

_MOST_ROWS = "max_num_voxels_during_training"


def moved(x: SparseConvTensor, features: Tensor, indices: Indices, sites: Sites) -> SparseConvTensor:
    """`features` on `sites`, with all else from `x`."""
    y, shape = x.replace_feature(features), sites.spatial_shape
    y._indices, y._shape, y.indice_dict = indices, shape and list(shape), x.indice_dict.copy()
    return y


def _default_most_rows(state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    state_dict.setdefault(prefix + _MOST_ROWS, torch.zeros(1, dtype=torch.int32))


class WindowLayer(SparseModule):
    def __init__(
        self,
        ndim: int,
        sizes: tuple[Sizes, Sizes, Sizes, Sizes],
        indice_key: Any,
        algo: ConvAlgo | None,
        record_voxel_count: bool,
        name: str | None,
        device: Any = None,
    ) -> None:
        super().__init__(name)
        self.ndim = check_integer("ndim", ndim, 1, MAX_DIMS)
        self.kernel_size, self.stride, self.padding, self.dilation = map(list, strided_geometry(ndim, *sizes))
        self.indice_key, self.algo = indice_key, algo or ConvAlgo.MaskImplicitGemm
        self.record_voxel_count = record_voxel_count
        if record_voxel_count:
            self.register_buffer(_MOST_ROWS, torch.zeros(1, dtype=torch.int32, device=device))
            self._register_load_state_dict_pre_hook(_default_most_rows)

    def get_max_num_voxels(self) -> Tensor | None:
        """With `record_voxel_count`, the most rows that this layer has made."""
        return self._buffers.get(_MOST_ROWS)

    def _new_geometry(self, x: SparseConvTensor, dims: int, kernel_size: Sizes) -> Geometry:
        """The geometry of a step onto new sites, whose key must be new."""
        if self.indice_key in x.indice_dict:
            raise ValueError(
                f"indice_key {self.indice_key!r} is taken by an earlier layer. Only submanifold layers share "
                "a key, and inverse layers refer to one; give this layer its own."
            )
        sizes = (*self.stride,), (*self.padding,), (*self.dilation,)
        return layer_geometry(strided_geometry, dims, kernel_size, *sizes)

    def _stepped(self, x: SparseConvTensor, route: Route, features: Tensor) -> SparseConvTensor:
        """`features` at the end of `route`, with the way back under this layer's key."""
        inputs, outputs, geometry, transposed, _ = route
        y = moved(x, features, Indices(None, outputs), outputs)
        if self.indice_key is not None:
            step = IndiceData(geometry, transposed, inputs, outputs, x._indices, y._indices, False)
            y.indice_dict[self.indice_key] = step
        if (most_rows := self.get_max_num_voxels()) is not None:
            most_rows.clamp_(min=features.shape[0])
        return y

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "indice_key")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

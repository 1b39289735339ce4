"""Convolution layers in one to four dimensions."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from sparsepool.checks import check_dtype, check_groups
from sparsepool.functional import routes
from sparsepool.functional.conv import convolve, kernel_size_of
from sparsepool.functional.routes import Route
from sparsepool.kernels.batch_norm import Norm
from sparsepool.kernels.tables import Axes, Geometry
from sparsepool.kernels.tracing import uses_sites
from sparsepool.nn.module import SparseModule, weight_and_bias
from sparsepool.rules.geometry import Sizes, layer_geometry, strided_geometry, submanifold_geometry
from sparsepool.rules.sites import Sites
from sparsepool.tensor import SparseTensor, check_sparse, features_on, on_sites


def residual_on(sites: Sites, residual: SparseTensor, channels: int) -> Tensor:
    check_sparse("residual", residual)
    features = features_on("residual and the convolution's output", sites, residual)
    if features.shape[1] != channels:
        raise ValueError(f"residual has {features.shape[1]} channels; expected {channels}.")
    return features


def _geometry_of(layer: Any, size: Axes) -> Geometry:
    return layer_geometry(strided_geometry, len(size), size, layer.stride, layer.padding, layer.dilation)


class Convolution(SparseModule):
    """What the four kinds share. `weight` is `[out, *kernel, in / groups]`."""

    _dims: ClassVar[int]
    _shown: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        groups: int,
        bias: bool,
        device: Any,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        in_channels, out_channels, groups = check_groups(in_channels, out_channels, groups)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = submanifold_geometry(self._dims, kernel_size, 1).size
        shape = (out_channels, *self.kernel_size, in_channels // groups)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=check_dtype(dtype)))
        self.bias: Tensor | None
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Torch's initialisation, which counts a transposed layer's fan from its outputs."""
        transposed = isinstance(self, _InverseConv | _ConvTranspose)
        channels = self.out_channels if transposed else self.in_channels
        bound = (channels // self.groups * math.prod(self.kernel_size)) ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def _route(self, x: SparseTensor, size: Axes, target: SparseTensor | None) -> Route:
        raise NotImplementedError

    @uses_sites
    def forward(self, x: SparseTensor) -> SparseTensor:
        return self._fused(x)

    def _fused(
        self,
        x: SparseTensor,
        norm: Norm | None = None,
        residual: SparseTensor | None = None,
        relu: bool = False,
        target: SparseTensor | None = None,
    ) -> SparseTensor:
        (weight, bias), groups = weight_and_bias(self), self.groups
        route = self._route(x, kernel_size_of(x, weight, groups), target)
        added = None if residual is None else residual_on(route.outputs, residual, weight.shape[0])
        out = convolve(
            x.features, weight, route, bias=bias, groups=groups, norm=norm, residual=added, relu=relu
        )
        return on_sites(out, route.outputs, route.steps)

    def extra_repr(self) -> str:
        sizes = "".join(f", {name}={getattr(self, name)}" for name in ("kernel_size", *self._shown))
        options = f", groups={self.groups}" * (self.groups > 1) + ", bias=False" * (self.bias is None)
        return f"{self.in_channels}, {self.out_channels}{sizes}{options}"


class _SubmanifoldConv(Convolution):
    """Dense convolution with `padding="same"`, on the input's sites."""

    _shown = ("dilation",)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, groups, bias, device, dtype)
        self.dilation = submanifold_geometry(self._dims, kernel_size, dilation).dilation

    def _route(self, x: SparseTensor, size: Axes, target: SparseTensor | None) -> Route:
        return routes.submanifold_route(
            x, layer_geometry(submanifold_geometry, len(size), size, self.dilation)
        )


class _Conv(Convolution):
    """Dense convolution, on every site whose window holds an active one."""

    _shown = ("stride", "padding", "dilation")

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, groups, bias, device, dtype)
        geometry = strided_geometry(self._dims, kernel_size, stride, padding, dilation)
        _, self.stride, self.padding, self.dilation = geometry

    def _route(self, x: SparseTensor, size: Axes, target: SparseTensor | None) -> Route:
        return routes.strided_route(x, _geometry_of(self, size))


class _InverseConv(Convolution):
    """Dense transposed convolution back over the last strided layer, on that layer's input sites."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        groups: int = 1,
        bias: bool = True,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, groups, bias, device, dtype)

    def _route(self, x: SparseTensor, size: Axes, target: SparseTensor | None) -> Route:
        return routes.inverse_route(x, size)


class _ConvTranspose(Convolution):
    """Dense transposed convolution, on every site that an active one reaches, or on `target`'s alone."""

    _shown = ("stride", "padding", "output_padding", "dilation")

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, groups, bias, device, dtype)
        geometry = strided_geometry(self._dims, kernel_size, stride, padding, dilation)
        _, self.stride, self.padding, self.dilation = geometry
        self.output_padding = routes.check_output_padding(output_padding, geometry)

    def _route(self, x: SparseTensor, size: Axes, target: SparseTensor | None) -> Route:
        return routes.transposed_route(x, _geometry_of(self, size), self.output_padding, target)

    @uses_sites
    def forward(self, x: SparseTensor, target: SparseTensor | None = None) -> SparseTensor:
        return self._fused(x, target=target)


class SubmanifoldConv1d(_SubmanifoldConv):
    _dims = 1


class SubmanifoldConv2d(_SubmanifoldConv):
    _dims = 2


class SubmanifoldConv3d(_SubmanifoldConv):
    _dims = 3


class SubmanifoldConv4d(_SubmanifoldConv):
    _dims = 4


class Conv1d(_Conv):
    _dims = 1


class Conv2d(_Conv):
    _dims = 2


class Conv3d(_Conv):
    _dims = 3


class Conv4d(_Conv):
    _dims = 4


class InverseConv1d(_InverseConv):
    _dims = 1


class InverseConv2d(_InverseConv):
    _dims = 2


class InverseConv3d(_InverseConv):
    _dims = 3


class InverseConv4d(_InverseConv):
    _dims = 4


class ConvTranspose1d(_ConvTranspose):
    _dims = 1


class ConvTranspose2d(_ConvTranspose):
    _dims = 2


class ConvTranspose3d(_ConvTranspose):
    _dims = 3


class ConvTranspose4d(_ConvTranspose):
    _dims = 4


# A subclass may have a forward of its own, which fusing would skip.
FUSIBLE = frozenset(layer for kind in Convolution.__subclasses__() for layer in kind.__subclasses__())

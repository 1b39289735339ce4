"""spconv's convolutions. A weight is `[out, *kernel, in / groups]`, as ours is."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from sparsepool.checks import check_dtype, check_groups
from sparsepool.compat.spconv._window import WindowLayer, moved
from sparsepool.compat.spconv.core import ConvAlgo, IndiceData, SparseConvTensor, check_tensor, checked
from sparsepool.compat.spconv.modules import FUSIBLE
from sparsepool.functional.conv import convolve, kernel_size_of
from sparsepool.functional.routes import Route
from sparsepool.kernels.batch_norm import Norm
from sparsepool.kernels.tables import Axes, Geometry
from sparsepool.kernels.tracing import tracing, uses_sites
from sparsepool.nn.module import weight_and_bias
from sparsepool.rules.geometry import Sizes, layer_geometry, per_axis, submanifold_geometry
from sparsepool.rules.sites import Sites
from sparsepool.tensor import SparseTensor, features_on


class SparseConvolution(WindowLayer):
    """The base of all four kinds. `algo`, `fp32_accum` and `large_kernel_fast_algo` have no effect.

    mmdetection3d replaces `SparseModule._version` and `SparseModule._load_from_state_dict`, so this class
    overrides neither, and owns its parameters directly.
    """

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes = 3,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool | None = True,
        subm: bool = False,
        output_padding: Sizes = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        act_type: Any = None,
        act_alpha: float = 0,
        act_beta: float = 0,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        counts_rows = record_voxel_count and not (subm or inverse)
        sizes = (kernel_size, stride, padding, dilation)
        super().__init__(ndim, sizes, indice_key, algo, counts_rows, name, device)
        in_channels, out_channels, groups = check_groups(in_channels, out_channels, groups)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.output_padding = list(per_axis("output_padding", output_padding, ndim, 0))
        self.subm, self.transposed, self.inverse = subm, transposed, inverse
        self.fp32_accum, self.act_alpha, self.act_beta = fp32_accum, act_alpha, act_beta
        self.act_type = act_type
        self.conv1x1 = max(self.kernel_size) == 1 and (subm or max(self.stride) == 1)
        self._check_arguments()
        self.weight_shape = [out_channels, *self.kernel_size, in_channels // groups]
        self.weight = nn.Parameter(torch.empty(self.weight_shape, device=device, dtype=check_dtype(dtype)))
        self.bias: Tensor | None
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(out_channels)) if bias else None)
        self.reset_parameters()

    def _check_arguments(self) -> None:
        if self.subm and not math.prod(self.kernel_size) % 2:
            raise ValueError(
                f"kernel_size is {self.kernel_size}; spconv's submanifold layers need odd sizes."
            )
        if self.conv1x1 and not self.subm and any(self.padding):
            raise ValueError(f"padding is {self.padding}; expected 0 for a size-1 kernel at stride 1.")

    @property
    def act_type(self) -> None:
        return None

    @act_type.setter
    def act_type(self, activation: Any) -> None:
        if activation is not None and getattr(activation, "name", None) != "None_":
            raise ValueError(f"act_type is {activation}; put the activation after the layer instead.")

    def reset_parameters(self) -> None:
        bound = math.prod(self.weight.shape[1:]) ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def is_inverseable(self) -> bool:
        return self.indice_key is not None and not self.subm

    @uses_sites
    def forward(self, input: SparseConvTensor, add_input: SparseConvTensor | None = None) -> SparseConvTensor:
        y = self._fused(input)
        return y if add_input is None else y + add_input

    def _fused(
        self, input: SparseConvTensor, norm: Norm | None = None, residual: None = None, relu: bool = False
    ) -> SparseConvTensor:
        check_tensor(input)
        earlier = input.indice_dict.get(self.indice_key)
        x, (weight, bias) = checked(input, earlier._target if earlier else None), weight_and_bias(self)
        sites, size = x._sites, kernel_size_of(x, weight, self.groups)
        features = x.features
        if self.conv1x1 or self.subm:
            geometry = layer_geometry(submanifold_geometry, len(size), size, (*self.dilation,))
            route = Route(sites, sites, geometry)
            if not self.conv1x1:
                self._check_shared_key(earlier, geometry, sites)
            elif self.groups == 1:
                # spconv reads this weight's memory as [in, out], and its checkpoints were trained so.
                weight = weight.reshape(weight.shape[-1], *size, -1).transpose(0, -1)
        elif self.inverse:
            step, features = self._step_to_undo(earlier, size, x)
            route = Route(
                step._target.current(), step._source.current(), step._geometry, not step._transposed
            )
        else:
            geometry = self._new_geometry(input, len(size), size)
            reached = sites.reached(geometry, self._extra_cells(geometry) if self.transposed else None)
            route = Route(sites, reached, geometry, self.transposed)

        out = convolve(features, weight, route, bias=bias, groups=self.groups, norm=norm, relu=relu)
        if self.conv1x1 or self.subm:
            return self._in_place(input, route, out, earlier)
        if self.inverse:  # The same tensor of indices comes back, unless it has been edited since.
            return moved(input, out, step._source_indices.of(route.outputs), route.outputs)
        return self._stepped(input, route, out)

    def _in_place(
        self, input: SparseConvTensor, route: Route, features: Tensor, earlier: IndiceData | None
    ) -> SparseConvTensor:
        sites, y = route.outputs, input.replace_feature(features)
        y._indices = indices = input._indices.of(sites) if tracing() else input._indices
        if not self.conv1x1:
            y.indice_dict = input.indice_dict.copy()
            if self.indice_key is not None and not (earlier and earlier._source is sites):
                y.indice_dict[self.indice_key] = IndiceData(
                    route.geometry, False, sites, sites, indices, indices, True
                )
        return y

    def _extra_cells(self, geometry: Geometry) -> Axes:
        """The output padding that gives spconv's transposed grid, which takes no account of dilation."""
        axes = zip(self.output_padding, geometry.size, geometry.dilation, strict=True)
        return tuple(extra - (size - 1) * (dilation - 1) for extra, size, dilation in axes)

    def _check_shared_key(self, earlier: IndiceData | None, geometry: Geometry, sites: Sites) -> None:
        if earlier is None or (
            earlier.is_subm and earlier._geometry == geometry and earlier._source is sites
        ):
            return
        facts: list[tuple[str, Any, Any]] = [
            ("submanifold", earlier.is_subm, True),
            ("kernel_size", earlier._geometry.size, geometry.size),
            ("dilation", earlier._geometry.dilation, geometry.dilation),
        ]
        if not tracing():  # Where these are symbols, the layer gets tables for its own sites all the same.
            facts.append(("spatial_shape", earlier._source.spatial_shape, sites.spatial_shape))
            facts.append(("rows", len(earlier._source.coords), len(sites.coords)))
        for name, theirs, ours in facts:
            if theirs != ours:
                raise ValueError(
                    f"indice_key {self.indice_key!r} belongs to a layer with {name}={theirs}, but this one "
                    f"has {name}={ours}. Give it another key, or none."
                )

    def _step_to_undo(
        self, step: IndiceData | None, size: Axes, x: SparseTensor
    ) -> tuple[IndiceData, Tensor]:
        """The step under this layer's key, and the features on that step's output sites."""
        key = f"indice_key {self.indice_key!r}"
        if step is None or step.is_subm:
            raise ValueError(f"{key} names no earlier strided convolution or pool for this layer to undo.")
        if step._geometry.size != size:
            raise ValueError(f"kernel_size is {list(size)}; expected {step.ksize}, as under {key}.")
        made, given = step._target, x._sites
        if made is given:
            return step, x.features
        if made.spatial_shape != given.spatial_shape:
            raise ValueError(
                f"input is on the grid {given.spatial_shape}, and the layer with {key} made sites on "
                f"{made.spatial_shape}. The layers in between must keep the sites and their order."
            )
        return step, features_on(f"input and the output of the layer with {key}", made, x)

    def extra_repr(self) -> str:
        options = f", groups={self.groups}" * (self.groups > 1) + ", bias=False" * (self.bias is None)
        return f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}{options}"


class _Conv(SparseConvolution):
    _dims: ClassVar[int]
    _transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool | None = True,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            self._dims, in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias,
            transposed=self._transposed, indice_key=indice_key, algo=algo, fp32_accum=fp32_accum,
            record_voxel_count=record_voxel_count, name=name,
        )  # fmt: skip


class _SubMConv(SparseConvolution):
    """`stride` and `padding` have no effect."""

    _dims: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool | None = True,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            self._dims, in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias,
            subm=True, indice_key=indice_key, algo=algo, fp32_accum=fp32_accum, name=name,
        )  # fmt: skip


class _InverseConv(SparseConvolution):
    _dims: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        indice_key: Any,
        bias: bool | None = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            self._dims, in_channels, out_channels, kernel_size, bias=bias,
            inverse=True, indice_key=indice_key, algo=algo, fp32_accum=fp32_accum, name=name,
        )  # fmt: skip


class SubMConv1d(_SubMConv):
    _dims = 1


class SubMConv2d(_SubMConv):
    _dims = 2


class SubMConv3d(_SubMConv):
    _dims = 3


class SubMConv4d(_SubMConv):
    _dims = 4


class SparseConv1d(_Conv):
    _dims = 1


class SparseConv2d(_Conv):
    _dims = 2


class SparseConv3d(_Conv):
    _dims = 3


class SparseConv4d(_Conv):
    _dims = 4


class SparseConvTranspose1d(_Conv):
    _dims, _transposed = 1, True


class SparseConvTranspose2d(_Conv):
    _dims, _transposed = 2, True


class SparseConvTranspose3d(_Conv):
    _dims, _transposed = 3, True


class SparseConvTranspose4d(_Conv):
    _dims, _transposed = 4, True


class SparseInverseConv1d(_InverseConv):
    _dims = 1


class SparseInverseConv2d(_InverseConv):
    _dims = 2


class SparseInverseConv3d(_InverseConv):
    _dims = 3


class SparseInverseConv4d(_InverseConv):
    _dims = 4


DEFAULT_SPARSE_CONV_TYPES = {
    layer for kind in (_SubMConv, _Conv, _InverseConv) for layer in kind.__subclasses__()
}
FUSIBLE.update(DEFAULT_SPARSE_CONV_TYPES, [SparseConvolution])

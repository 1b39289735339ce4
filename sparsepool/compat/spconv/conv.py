"""spconv's convolutions. A weight is `[out, *kernel, in / groups]`, as ours is."""

import math
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from sparsepool.checks import check_dtype, check_floats, check_groups, check_vector
from sparsepool.compat.spconv._indices import Indices, Snapshot
from sparsepool.compat.spconv._repeats import RepeatConv, RepeatLinks, distinct
from sparsepool.compat.spconv._window import WindowLayer, moved, route_between
from sparsepool.compat.spconv.core import ConvAlgo, IndiceData, SparseConvTensor, check_tensor, checked
from sparsepool.compat.spconv.modules import FUSIBLE
from sparsepool.functional.active_pooling import pool_groups, spread_groups
from sparsepool.functional.batch_norm import NormState, apply_norm
from sparsepool.functional.conv import computed_features, convolve, convolve_groups, kernel_size_of
from sparsepool.functional.groups import bundles
from sparsepool.functional.routes import Route, submanifold_route
from sparsepool.kernels.eager import eager
from sparsepool.kernels.tables import Axes, Geometry
from sparsepool.rules.geometry import Sizes, per_axis, submanifold_geometry
from sparsepool.tensor import SparseTensor, on_sites

# The norm that follows a convolution, if any, and whether a ReLU follows that.
Tail = tuple[NormState | None, bool]


class _Job(NamedTuple):
    """One call of a layer, once it is checked."""

    input: SparseConvTensor
    x: SparseTensor
    source: Snapshot
    weight: Tensor
    size: Axes
    tail: Tail


def _finished(features: Tensor, tail: Tail) -> Tensor:
    norm, relu = tail
    return features if norm is None else apply_norm(features, norm, relu)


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

    @eager
    def forward(self, input: SparseConvTensor, add_input: SparseConvTensor | None = None) -> SparseConvTensor:
        y = self._convolve(input)
        return y if add_input is None else y + add_input

    def _convolve(self, input: SparseConvTensor, tail: Tail = (None, False)) -> SparseConvTensor:
        check_tensor(input)
        earlier = input.indice_dict.get(self.indice_key)
        x, source = checked(input, earlier._target if earlier else None)
        weight = self.weight
        size = kernel_size_of(x, weight, self.groups)
        job = _Job(input, x, source, weight, size, tail)
        if self.conv1x1:
            return self._pointwise(job)
        if self.subm:
            return self._submanifold(job, earlier)
        return self._inverse(job, earlier) if self.inverse else self._onto_new_sites(job)

    def _along(self, route: Route, x: SparseTensor, weight: Tensor, tail: Tail) -> Tensor:
        if self.groups > 1:
            return _finished(convolve_groups(x, weight, self.bias, self.groups, route).features, tail)
        norm, relu = tail
        return convolve(computed_features(x, weight), weight, self.bias, route, norm, None, relu).features

    def _pointwise(self, job: _Job) -> SparseConvTensor:
        input, x, _, weight, size, tail = job
        if self.groups == 1:
            # spconv reads this weight's memory as [in, out], and its checkpoints were trained so.
            weight = weight.reshape(weight.shape[-1], *size, -1).transpose(0, -1)
        return input.replace_feature(self._along(submanifold_route(x, size, 1), x, weight, tail))

    def _submanifold(self, job: _Job, earlier: IndiceData | None) -> SparseConvTensor:
        input, x, source, weight, size, tail = job
        geometry, keys = submanifold_geometry(len(size), size, (*self.dilation,)), input.indice_dict.copy()
        if earlier:
            self._check_shared_key(earlier, geometry, source)
        if self.indice_key is not None and not (earlier and earlier._source is source):
            indices = input._indices
            keys[self.indice_key] = IndiceData(geometry, False, source, source, indices, indices, True)
        if source.repeats:
            features = self._over_repeats(job, geometry)
        else:
            features = self._along(route_between(x._sites, x._sites, geometry, False), x, weight, tail)
        y = input.replace_feature(features)
        y.indice_dict = keys
        return y

    def _over_repeats(self, job: _Job, geometry: Geometry) -> Tensor:
        _, x, (sites, repeats), weight, _, tail = job
        links = sites.cache.get(("repeats", geometry), RepeatLinks, sites, repeats, geometry)
        if not (x.features.requires_grad and torch.is_grad_enabled()):
            return self._along(Route(links, False, sites, ()), x, weight, tail)
        features = computed_features(x, weight)
        whole = (features, weight, check_vector("bias", self.bias, len(weight), features))
        if self.groups == 1:
            return _finished(RepeatConv.apply(*whole, links), tail)
        parts = [RepeatConv.apply(*bundle, links) for bundle in bundles(*whole, self.groups)]
        return _finished(torch.cat(parts, dim=1), tail)

    def _onto_new_sites(self, job: _Job) -> SparseConvTensor:
        input, x, source, weight, size, tail = job
        geometry = self._new_geometry(input, len(size), size)
        if source.repeats:
            sites, groups = distinct(source.sites)
            x = on_sites(pool_groups(check_floats("features", x.features), groups, "sum"), sites)
        target = x._sites.reached(geometry, self._extra_cells(geometry) if self.transposed else None)
        route = route_between(x._sites, target, geometry, self.transposed)
        return self._stepped(input, source, route, self._along(route, x, weight, tail))

    def _inverse(self, job: _Job, earlier: IndiceData | None) -> SparseConvTensor:
        input, x, source, weight, size, tail = job
        step = self._step_to_undo(earlier, size, source)
        before, indices = step._source, step._source_indices
        # The table serves every row of a repeated site, but the gradient's table finds only the first.
        merges = before.repeats and torch.is_grad_enabled()
        sites, groups = distinct(before.sites) if merges else (before.sites, None)
        route = route_between(step._target.sites, sites, step._geometry, not step._transposed)
        if groups is None:
            features = self._along(route, x, weight, tail)
        else:
            features = _finished(spread_groups(self._along(route, x, weight, (None, False)), groups), tail)
        # The same tensor of indices comes back, unless it has been edited since.
        return moved(input, features, indices if indices.hold(before) else Indices(None, before), before)

    def _extra_cells(self, geometry: Geometry) -> Axes:
        """The output padding that gives spconv's transposed grid, which takes no account of dilation."""
        axes = zip(self.output_padding, geometry.size, geometry.dilation, strict=True)
        return tuple(extra - (size - 1) * (dilation - 1) for extra, size, dilation in axes)

    def _check_shared_key(self, earlier: IndiceData, geometry: Geometry, source: Snapshot) -> None:
        if earlier.is_subm and earlier._geometry == geometry and earlier._source is source:
            return
        for name, theirs, ours in [
            ("submanifold", earlier.is_subm, True),
            ("kernel_size", earlier._geometry.size, geometry.size),
            ("dilation", earlier._geometry.dilation, geometry.dilation),
            ("spatial_shape", earlier._source.sites.spatial_shape, source.sites.spatial_shape),
            ("rows", earlier._source.sites.list.rows, source.sites.list.rows),
        ]:
            if theirs != ours:
                raise ValueError(
                    f"indice_key {self.indice_key!r} belongs to a layer with {name}={theirs}, but this one "
                    f"has {name}={ours}. Give it another key, or none."
                )

    def _step_to_undo(self, step: IndiceData | None, size: Axes, source: Snapshot) -> IndiceData:
        key = f"indice_key {self.indice_key!r}"
        if step is None or step.is_subm:
            raise ValueError(f"{key} names no earlier strided convolution or pool for this layer to undo.")
        if step._geometry.size != size:
            raise ValueError(f"kernel_size is {list(size)}; expected {step.ksize}, as under {key}.")
        made, given = step._target.sites, source.sites
        if made.spatial_shape != given.spatial_shape or not source.equals(made.coords):
            raise ValueError(
                f"input has {given.list.rows} rows on the grid {given.spatial_shape}, which are not the "
                f"{made.list.rows} on {made.spatial_shape} that the layer with {key} made. "
                "The layers in between must keep the sites and their order."
            )
        return step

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

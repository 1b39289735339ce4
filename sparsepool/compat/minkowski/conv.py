"""MinkowskiEngine's convolutions. A kernel is `[offsets, in, out]`, with the first axis running fastest."""

from typing import Any

import torch
from torch import Tensor, nn

from sparsepool.checks import check_floats, check_integer
from sparsepool.compat.minkowski._deferred import pays
from sparsepool.compat.minkowski.network import MinkowskiModuleBase
from sparsepool.compat.minkowski.options import KernelGenerator, RegionType
from sparsepool.compat.minkowski.tensor import SparseTensor, _key_or_coordinates
from sparsepool.functional.conv import convolve
from sparsepool.functional.cross_conv import convolve_cross
from sparsepool.functional.routes import Route
from sparsepool.kernels.batch_norm import Norm
from sparsepool.nn.module import weight_and_bias
from sparsepool.rules.geometry import Sizes


class MinkowskiConvolutionBase(MinkowskiModuleBase):
    """A `kernel_generator` overrides the sizes beside it. `convolution_mode` has no effect."""

    _channelwise = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes = -1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        is_transpose: bool = False,
        expand_coordinates: bool = False,
        convolution_mode: Any = None,
        dimension: int | None = -1,
    ) -> None:
        super().__init__()
        self.in_channels = check_integer("in_channels", in_channels, 1)
        self.out_channels = check_integer("out_channels", out_channels, 1)
        kernel = kernel_generator or KernelGenerator(kernel_size, stride, dilation, dimension=dimension)
        kernel.expand_coordinates = expand_coordinates
        self.kernel_generator, self.dimension, self.is_transpose = kernel, kernel.dimension, is_transpose
        self.use_mm = kernel.kernel_volume == 1 and max(kernel.kernel_stride) == 1
        shape: tuple[int, ...] = (kernel.kernel_volume, self.in_channels, self.out_channels)
        self._shape = shape[:2] if self._channelwise else shape[1:] if self.use_mm else shape
        self.kernel = nn.Parameter(torch.empty(self._shape))
        self.bias: Tensor | None
        self.register_parameter("bias", nn.Parameter(torch.empty(1, self.out_channels)) if bias else None)
        self.reset_parameters(is_transpose)

    def reset_parameters(self, is_transpose: bool = False) -> None:
        channels = self.out_channels if is_transpose else self.in_channels
        bound = (channels * self.kernel_generator.kernel_volume) ** -0.5
        nn.init.uniform_(self.kernel, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, input: SparseTensor, coordinates: Any = None) -> SparseTensor:
        """`coordinates` chooses the output's sites: a sparse tensor, a key, or `[N, 1 + D]`."""
        return self._fused(input, _key_or_coordinates(input, coordinates))

    def _fused(
        self,
        input: SparseTensor,
        target: Any,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        relu: bool = False,
    ) -> SparseTensor:
        """A cross takes no `norm`."""
        generator = self.kernel_generator
        manager, key, hidden = input._manager, input._key, input._still_hidden()
        features = check_floats("input", input._F if hidden is None else hidden.read())
        kernel, bias = weight_and_bias(self, "kernel")
        bias = None if bias is None else bias.view(-1)
        if features.shape[1] != self.in_channels:
            raise ValueError(f"input has {features.shape[1]} channels; expected {self.in_channels}.")
        if kernel.shape != self._shape:
            raise ValueError(f"kernel is {list(kernel.shape)}; expected {list(self._shape)}.")
        if self.use_mm and generator.dimension == manager.D:
            sites = manager._sites(key)
            route = Route(sites, sites, generator._geometry())
        else:
            route, key = manager._route(key, generator, self.is_transpose, target)
        groups = self.in_channels if self._channelwise else 1
        kernel = (
            kernel if kernel.ndim == 3 else kernel.reshape(generator.kernel_volume, -1, self.out_channels)
        )
        weight = kernel.permute(2, 0, 1)
        if generator.region_type == RegionType.HYPER_CROSS:
            out = convolve_cross(features, *_arms(weight, generator), route, bias, groups)
        elif (
            hidden
            and not norm
            and groups == 1
            and pays(hidden.gpu, route.outputs.coords.shape[0], self.out_channels)
        ):
            return input._like(hidden.convolved(weight, bias, route), key)
        else:
            out = convolve(
                features, weight, route, bias=bias, groups=groups, norm=norm, residual=residual, relu=relu
            )
        return input._output(out, key)

    def extra_repr(self) -> str:
        return f"in={self.in_channels}, out={self.out_channels}, {self.kernel_generator}"


def _arms(weights: Tensor, generator: KernelGenerator) -> tuple[Tensor, list[Tensor]]:
    """A cross holds its centre, and then for each axis the offsets +1 to +r and -r to -1."""
    centre, *arms = weights.split([1, *(size - 1 for size in generator.kernel_size)], dim=1)
    return centre, [arm.roll(arm.shape[1] // 2, 1) for arm in arms[::-1]]


class _Convolution(MinkowskiConvolutionBase):
    _transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes = -1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        convolution_mode: Any = None,
        dimension: int | None = None,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, dilation, bias, kernel_generator,
            is_transpose=self._transposed, expand_coordinates=expand_coordinates, dimension=dimension,
        )  # fmt: skip


class MinkowskiConvolution(_Convolution):
    """On the input's sites or, with a stride, on the coarser cells that hold them."""


class MinkowskiConvolutionTranspose(_Convolution):
    """On the manager's first site set of the finer stride or, if it has none, on every site reached."""

    _transposed = True


class MinkowskiGenerativeConvolutionTranspose(MinkowskiConvolutionBase):
    """On every site reached."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes = -1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        convolution_mode: Any = None,
        dimension: int | None = None,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, dilation, bias, kernel_generator,
            is_transpose=True, expand_coordinates=True, dimension=dimension,
        )  # fmt: skip


class MinkowskiChannelwiseConvolution(MinkowskiConvolutionBase):
    """Each channel by itself, with a kernel `[offsets, channels]`."""

    _channelwise = True

    def __init__(
        self,
        in_channels: int,
        kernel_size: Sizes = -1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        dimension: int = -1,
    ) -> None:
        super().__init__(
            in_channels,
            in_channels,
            kernel_size,
            stride,
            dilation,
            bias,
            kernel_generator,
            dimension=dimension,
        )

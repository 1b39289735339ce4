"""Residual blocks, with the children's names that checkpoints and subclasses rely on."""

from typing import Any

from torch import nn

from sparsepool.compat.minkowski.conv import MinkowskiConvolution
from sparsepool.compat.minkowski.norms import MinkowskiBatchNorm, MinkowskiSyncBatchNorm
from sparsepool.compat.minkowski.options import RegionType
from sparsepool.compat.minkowski.pointwise import MinkowskiReLU
from sparsepool.compat.minkowski.tensor import SparseTensor
from sparsepool.nn.batch_norm import is_plain_norm, norm_of
from sparsepool.nn.module import is_plain


class _Block(nn.Module):
    expansion = 1

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        dilation: int = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        for number, sizes in enumerate(self._convolutions(inplanes, planes, stride, dilation), 1):
            self.add_module(f"conv{number}", MinkowskiConvolution(*sizes, dimension=dimension))  # type: ignore[misc]
            self.add_module(f"norm{number}", MinkowskiBatchNorm(sizes[1], momentum=bn_momentum))
        self.relu, self.downsample = MinkowskiReLU(inplace=True), downsample

    def _convolutions(self, inplanes: int, planes: int, stride: int, dilation: int) -> list[tuple]:
        """For each: the channels in and out, the kernel's size, the stride and the dilation."""
        raise NotImplementedError

    def _step(self, number: int, x: Any, shortcut: Any = None) -> Any:
        """A convolution, its norm, the sum and the ReLU: as one, if nobody could tell."""
        modules: Any = self._modules
        conv, norm, relu = modules[f"conv{number}"], modules[f"norm{number}"], modules["relu"]
        if _are_fusible(conv, norm, relu) and type(x) is SparseTensor and _fits(conv, x, shortcut):
            added = None if shortcut is None else shortcut._read()
            return conv._fused(x, None, norm_of(norm._modules["bn"]), added, True)
        out = norm(conv(x))
        if shortcut is not None:
            out += shortcut
        return relu(out)

    def _shortcut(self, x: Any) -> Any:
        return x if self.downsample is None else self.downsample(x)


def _are_fusible(conv: Any, norm: Any, relu: Any) -> bool:
    return (
        is_plain(conv, (MinkowskiConvolution,))
        and conv.kernel_generator.region_type == RegionType.HYPER_CUBE
        and is_plain(norm, (MinkowskiBatchNorm, MinkowskiSyncBatchNorm))
        and is_plain_norm(norm._modules["bn"])
        and is_plain(relu, (MinkowskiReLU,))
        and is_plain(relu._modules["module"], (nn.ReLU,))
    )


def _fits(conv: Any, x: Any, shortcut: Any) -> bool:
    """Whether there is no shortcut, or one with the rows and channels of the convolution's output."""
    if shortcut is None:
        return True
    generator = conv.kernel_generator
    return (
        type(shortcut) is SparseTensor
        and max(generator.kernel_stride) == 1
        and not generator.expand_coordinates
        and (shortcut._manager, shortcut._key) == (x._manager, x._key)
        and shortcut._read().shape[1] == conv.out_channels
    )


class BasicBlock(_Block):
    def _convolutions(self, inplanes: int, planes: int, stride: int, dilation: int) -> list[tuple]:
        return [(inplanes, planes, 3, stride, dilation), (planes, planes, 3, 1, dilation)]

    def forward(self: Any, x: Any) -> Any:
        return self._step(2, self._step(1, x), self._shortcut(x))


class Bottleneck(_Block):
    expansion = 4

    def _convolutions(self, inplanes: int, planes: int, stride: int, dilation: int) -> list[tuple]:
        widened = planes * self.expansion
        return [(inplanes, planes, 1), (planes, planes, 3, stride, dilation), (planes, widened, 1)]

    def forward(self: Any, x: Any) -> Any:
        return self._step(3, self._step(2, self._step(1, x)), self._shortcut(x))

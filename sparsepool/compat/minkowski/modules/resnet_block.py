"""Residual blocks, with the children's names that checkpoints and subclasses rely on."""

from typing import Any

from torch import nn

from sparsepool.compat.minkowski.conv import MinkowskiConvolution
from sparsepool.compat.minkowski.norms import MinkowskiBatchNorm
from sparsepool.compat.minkowski.pointwise import MinkowskiReLU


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

    def _finish(self, out: Any, x: Any) -> Any:
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


class BasicBlock(_Block):
    def _convolutions(self, inplanes: int, planes: int, stride: int, dilation: int) -> list[tuple]:
        return [(inplanes, planes, 3, stride, dilation), (planes, planes, 3, 1, dilation)]

    def forward(self: Any, x: Any) -> Any:
        return self._finish(self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x))))), x)


class Bottleneck(_Block):
    expansion = 4

    def _convolutions(self, inplanes: int, planes: int, stride: int, dilation: int) -> list[tuple]:
        widened = planes * self.expansion
        return [(inplanes, planes, 1), (planes, planes, 3, stride, dilation), (planes, widened, 1)]

    def forward(self: Any, x: Any) -> Any:
        out = self.relu(self.norm1(self.conv1(x)))
        out = self.relu(self.norm2(self.conv2(out)))
        return self._finish(self.norm3(self.conv3(out)), x)

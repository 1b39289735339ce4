"""Pooling and unpooling layers in one to four dimensions."""

from typing import ClassVar

from sparsepool.functional.pooling import avg_pool, max_pool, sum_pool, unpool
from sparsepool.nn.module import SparseModule
from sparsepool.rules.geometry import Sizes, strided_geometry
from sparsepool.tensor import SparseTensor, check_sparse


class _WithAxes(SparseModule):
    _dims: ClassVar[int]

    def _checked(self, x: SparseTensor) -> SparseTensor:
        check_sparse("x", x)
        if x._sites.dims != self._dims:
            raise ValueError(f"x has {x._sites.dims} axes; expected {self._dims} for {type(self).__name__}.")
        return x


class _Pool(_WithAxes):
    def __init__(
        self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1
    ) -> None:
        super().__init__()
        stride = kernel_size if stride is None else stride
        geometry = strided_geometry(self._dims, kernel_size, stride, padding, dilation)
        self.kernel_size, self.stride, self.padding, self.dilation = geometry

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}={getattr(self, name)}" for name in ("kernel_size", "stride", "padding", "dilation")
        )


class _MaxPool(_Pool):
    """The greatest of each window's active sites. A tie sends its gradient to the first offset."""

    def forward(self, x: SparseTensor) -> SparseTensor:
        return max_pool(self._checked(x), self.kernel_size, self.stride, self.padding, self.dilation)


class _AvgPool(_Pool):
    """The mean of each window's active sites. Inactive ones do not count."""

    def forward(self, x: SparseTensor) -> SparseTensor:
        return avg_pool(self._checked(x), self.kernel_size, self.stride, self.padding, self.dilation)


class _SumPool(_Pool):
    """The sum of each window's active sites."""

    def forward(self, x: SparseTensor) -> SparseTensor:
        return sum_pool(self._checked(x), self.kernel_size, self.stride, self.padding, self.dilation)


class _Unpool(_WithAxes):
    """Back over the last strided layer: each of its input sites sums the sites whose window held it."""

    def forward(self, x: SparseTensor) -> SparseTensor:
        return unpool(self._checked(x))


class MaxPool1d(_MaxPool):
    _dims = 1


class MaxPool2d(_MaxPool):
    _dims = 2


class MaxPool3d(_MaxPool):
    _dims = 3


class MaxPool4d(_MaxPool):
    _dims = 4


class AvgPool1d(_AvgPool):
    _dims = 1


class AvgPool2d(_AvgPool):
    _dims = 2


class AvgPool3d(_AvgPool):
    _dims = 3


class AvgPool4d(_AvgPool):
    _dims = 4


class SumPool1d(_SumPool):
    _dims = 1


class SumPool2d(_SumPool):
    _dims = 2


class SumPool3d(_SumPool):
    _dims = 3


class SumPool4d(_SumPool):
    _dims = 4


class Unpool1d(_Unpool):
    _dims = 1


class Unpool2d(_Unpool):
    _dims = 2


class Unpool3d(_Unpool):
    _dims = 3


class Unpool4d(_Unpool):
    _dims = 4

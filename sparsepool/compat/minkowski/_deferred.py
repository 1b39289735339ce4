"""Fusing a norm with the sum and the ReLU after it, in inference, though a client calls them one by one.

The norm waits until its result is needed. That is right only if nobody writes to its operands meanwhile. So
a layer's output stays hidden until it is first asked for, and if work still waits on it then, it is copied.
"""

import torch
from torch import Tensor

from sparsepool.functional.batch_norm import check_norm, normalize
from sparsepool.kernels.batch_norm import Norm
from sparsepool.kernels.internals import current_stream_handle
from sparsepool.kernels.padding import padding
from sparsepool.kernels.streams import current_stream
from sparsepool.kernels.tracing import tracing


def may_defer(rows: Tensor) -> bool:
    """A user's own CUDA graph could end before the result is needed, and would then lack the norm."""
    if torch.is_grad_enabled() or tracing():
        return False
    return not (rows.is_cuda and torch.cuda.is_current_stream_capturing()) or padding() is not None


class Hidden:
    """`norm(rows) + residual`, or without a norm the rows. Tensors that share features share one of these."""

    def __init__(self, rows: Tensor, norm: Norm | None = None, residual: Tensor | None = None) -> None:
        self._rows, self._norm, self._residual = rows, norm, residual
        self._stream = current_stream_handle(rows.get_device()) if rows.is_cuda else None
        self._is_lent = self.is_out = False

    @property
    def is_waiting(self) -> bool:
        return self._norm is not None

    def read(self, relu: bool = False) -> Tensor:
        """For a layer that neither writes to the features nor keeps them. A waiting norm can take a ReLU."""
        if self._norm is not None:
            self._rows, self._norm, self._residual = self._computed(relu), None, None
        return self._rows

    def _computed(self, relu: bool) -> Tensor:
        rows, norm, gpu = self._rows, self._norm, self._rows.get_device()
        assert norm is not None
        if rows.is_cuda and not tracing() and current_stream_handle(gpu) != self._stream:
            for operand in rows, self._residual, norm.running_mean:  # The norm's vectors share their memory.
                if operand is not None:
                    operand.record_stream(current_stream(gpu))
        return normalize(rows, norm, self._residual, relu)

    def hand_out(self) -> Tensor:
        if self._is_lent:
            self._rows, self._is_lent = self._rows.clone(), False
        self.is_out = True
        return self.read()

    def _lend(self) -> Tensor:
        rows, self._is_lent = self.read(), True
        return rows

    def normed(self, norm: Norm) -> "Hidden":
        """For a norm with running statistics. It is copied, since weights may be loaded before it runs."""
        rows = self._lend()
        vectors = check_norm(norm, rows.shape[1], rows)[:4]
        copies = iter(torch.stack([vector for vector in vectors if vector is not None]).unbind())
        return Hidden(
            rows, Norm._make([*[None if each is None else next(copies) for each in vectors], *norm[4:]])
        )

    def add(self, other: "Hidden", in_place: bool) -> "Hidden | None":
        """None unless the sum can wait too."""
        ours, theirs = self._rows, other._rows
        if not self.is_waiting or self._residual is not None or other is self:
            return None
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return None
        total = self if in_place else Hidden(ours, self._norm)
        total._residual = other._lend()
        return total

    def rectified(self, in_place: bool) -> "Hidden":
        """For a norm that waits."""
        if not in_place:
            return Hidden(self._computed(relu=True))
        self.read(relu=True)
        return self

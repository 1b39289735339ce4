"""Fusing a convolution with the norm, sum and ReLU after it, in inference, though a client calls each alone.

The work waits until its result is needed. That is right only if nobody writes to its operands meanwhile. So
weights are copied, and a layer's output stays hidden until it is first asked for. If work still waits on it
then, it is copied too.
"""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sparsepool.checks import check_vector
from sparsepool.functional.batch_norm import check_norm, normalize
from sparsepool.functional.conv import convolve, in_computed_type
from sparsepool.functional.routes import Route
from sparsepool.kernels.batch_norm import Norm
from sparsepool.kernels.internals import current_stream_handle, dispatch_modes, in_autocast
from sparsepool.kernels.padding import padding
from sparsepool.kernels.streams import current_stream
from sparsepool.kernels.tracing import tracing

# With fewer values in a layer's output, the copies take the host longer than the passes would take a GPU.
_LEAST_VALUES = 2**24


def pays(gpu: int, rows: int, channels: int) -> bool:
    """Under `graphed`, the host's time does not count."""
    return gpu < 0 or bool(dispatch_modes()) or rows * channels >= _LEAST_VALUES


def may_defer(gpu: int) -> bool:
    """A user's own CUDA graph could end before the result is needed, and would then lack the work."""
    if torch.is_grad_enabled() or tracing():
        return False
    is_capturing = gpu >= 0 and current_stream_handle(gpu) and torch.cuda.is_current_stream_capturing()
    return not is_capturing or padding() is not None


class _Loan:
    """Work holds one for as long as it waits on the rows."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows


class _Convolution(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    route: Route


class _Work(NamedTuple):
    """`norm(convolution(source)) + residual`, with either or both of the first two."""

    source: _Loan
    stream: torch.cuda.Stream | None
    convolution: _Convolution | None
    norm: Norm | None
    residual: _Loan | None

    @property
    def channels(self) -> int:
        return self.source.rows.shape[1] if self.convolution is None else self.convolution.weight.shape[0]

    def run(self, relu: bool) -> Tensor:
        source, stream, convolution, norm, residual = self
        rows, added, traced = source.rows, None if residual is None else residual.rows, tracing()
        if stream is not None and not traced and (caller := current_stream(rows.get_device())) is not stream:
            with torch.cuda.stream(stream):
                out = self.run(relu)
            caller.wait_stream(stream)
            out.record_stream(caller)
            return out
        if convolution is None:
            assert norm is not None
            return normalize(rows, norm, added, relu)
        weight, bias, route = convolution
        if in_autocast() and in_computed_type(rows, weight) is not rows:  # It has been turned on since.
            with torch.autocast(rows.device.type, enabled=False):
                return self.run(relu)
        if traced:
            route = Route(route.inputs.current(), route.outputs.current(), *route[2:])
        return convolve(rows, weight, route, bias=bias, norm=norm, residual=added, relu=relu)


class Hidden:
    """A layer's output, or the work that gives it. Tensors that share features share one of these."""

    is_out = False
    _loan: Callable[[], _Loan | None] | None = None

    def __init__(self, value: Tensor | _Work, gpu: int) -> None:
        self._value, self.gpu = value, gpu

    def __reduce__(self) -> tuple:
        return Hidden, (self.read(), -1), {"is_out": True}

    @property
    def awaits_norm(self) -> bool:
        return isinstance(work := self._value, _Work) and work.norm is not None

    def read(self) -> Tensor:
        """For a layer that neither writes to the features nor keeps them."""
        if isinstance(self._value, _Work):
            self._value = self._value.run(False)
        return self._value

    def hand_out(self) -> Tensor:
        if self._loan is not None and self._loan() is not None:
            self._value, self._loan = self.read().clone(), None
        self.is_out = True
        return self.read()

    def _lend(self) -> _Loan:
        if self._loan is None or (loan := self._loan()) is None:
            self._loan = weakref.ref(loan := _Loan(self.read()))
        return loan

    def _stream(self) -> torch.cuda.Stream | None:
        return None if self.gpu < 0 else current_stream(self.gpu)

    def convolved(self, weight: Tensor, bias: Tensor | None, route: Route) -> "Hidden":
        source = self._lend()
        if (rows := in_computed_type(source.rows, weight)) is not source.rows:
            source = _Loan(rows)
        weight = weight.to(rows.dtype, copy=True, memory_format=torch.contiguous_format)
        bias = None if bias is None else check_vector("bias", bias.clone(), weight.shape[0], rows)
        return Hidden(_Work(source, self._stream(), _Convolution(weight, bias, route), None, None), self.gpu)

    def normed(self, norm: Norm) -> "Hidden":
        """For a norm with running statistics."""
        work, stream = self._value, self._stream()
        if not (isinstance(work, _Work) and work.norm is None and work.stream is stream):
            work = _Work(self._lend(), stream, None, None, None)
        norm = _copy_of(check_norm(norm, work.channels, work.source.rows))
        return Hidden(_Work(*work[:3], norm, None), self.gpu)

    def add(self, other: "Hidden", in_place: bool) -> "Hidden | None":
        """For features on the same sites. None unless the sum can wait too."""
        work = self._value
        if not isinstance(work, _Work) or work.norm is None or work.residual is not None or other is self:
            return None
        rows = (residual := other._lend()).rows
        if (rows.shape[1], rows.dtype, self._stream()) != (
            work.channels,
            work.source.rows.dtype,
            work.stream,
        ):
            return None
        total = self if in_place else Hidden(work, self.gpu)
        total._value = _Work(*work[:4], residual)
        return total

    def rectified(self, in_place: bool) -> "Hidden":
        """If it `awaits_norm`."""
        assert isinstance(self._value, _Work)
        result = self if in_place else Hidden(self._value, self.gpu)
        result._value = self._value.run(True)
        return result


def _copy_of(norm: Norm) -> Norm:
    """In one launch."""
    vectors = [vector for vector in norm[:4] if vector is not None]
    copies = list(torch.stack(vectors).unbind())
    for place in 0, 1:
        if norm[place] is None:
            copies.insert(place, None)  # type: ignore[arg-type]
    return Norm._make((*copies, *norm[4:]))

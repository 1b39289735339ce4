"""Whether torch is watching, so that a kernel must not be called behind its back."""

from collections.abc import Callable, Sequence

import torch
from torch.compiler import is_dynamo_compiling

from sparsepool.kernels.internals import (
    dispatch_modes,
    in_dispatch_mode,
    in_forward_mode,
    in_jit_trace,
    in_torch_func,
)

_HAS_GUARDS = torch.__version__ >= "2.8"
exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", lambda: False)


def transforming() -> bool:
    """Under torch.func or in forward mode. Both follow plain torch alone, so they get the twins."""
    return in_torch_func() or in_forward_mode()


def tracing() -> bool:
    """Under a compiler, an exporter, a transform or any dispatch mode. Sizes may then be symbols."""
    if is_dynamo_compiling():
        return True
    if dispatch_modes() or in_dispatch_mode() or in_torch_func() or in_forward_mode():
        return True
    if in_jit_trace():
        raise RuntimeError(
            "torch.jit.trace would fix the number of sites, so sparsepool refuses it. "
            "Use torch.export.export, or torch.onnx.export with dynamo=True."
        )
    return False


def exporting_to_onnx() -> bool:
    return not is_dynamo_compiling() and exporting() and torch.onnx.is_in_onnx_export()


def constant(number: float) -> float:
    """The compiler takes a float for a symbol, and would start again on finding it in an operator's call."""
    if is_dynamo_compiling() and _HAS_GUARDS:
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        return guard_scalar(number)
    return number


def fails(condition: bool) -> bool:
    """Whether a condition on sizes is false. Where only the values can tell, the program asserts it later."""
    if not (_HAS_GUARDS and tracing()):
        return not condition
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    if not guard_or_true(condition):
        return True
    torch._check(condition)
    return False


def differ(shape: Sequence[int], expected: Sequence[int]) -> bool:
    if not tracing() or len(shape) != len(expected):
        return shape != expected
    return any(fails(size == wanted) for size, wanted in zip(shape, expected, strict=True))

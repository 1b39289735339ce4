"""Whether torch is watching, so that a kernel must not be called behind its back."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling

from sparsepool.kernels.internals import (
    compiler_takes_counts,
    early_dispatch_modes,
    fix_floats,
    in_forward_mode,
    in_jit_trace,
    in_torch_func,
    is_watched,
    uncompiled,
)
from sparsepool.kernels.padding import only_onlookers

Function = TypeVar("Function", bound=Callable[..., Any])

_COMPILES_WHOLE = torch.__version__ >= "2.11"
_HAS_GUARDS = torch.__version__ >= "2.8"
_exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", lambda: False)


def exporting() -> bool:
    """Torch 2.11's compiler answers yes for itself."""
    return not is_dynamo_compiling() and _exporting()


def transforming() -> bool:
    """Under torch.func or in forward mode. Both follow plain torch alone, so they get the twins."""
    return in_torch_func() or in_forward_mode()


def tracing() -> bool:
    """Under a compiler, an exporter, a transform or another's dispatch mode. Sizes may then be symbols."""
    if is_dynamo_compiling():
        return True
    if not is_watched():
        return False
    if not only_onlookers() or early_dispatch_modes() or transforming():
        return True
    if in_jit_trace():
        raise RuntimeError(
            "torch.jit.trace would fix the number of sites, so sparsepool refuses it. "
            "Use torch.export.export, or torch.onnx.export with dynamo=True."
        )
    return False


def exporting_to_onnx() -> bool:
    return exporting() and torch.onnx.is_in_onnx_export()


def constant(number: float) -> float:
    """The compiler takes a float for a symbol, and would start again on finding it in an operator's call."""
    if is_dynamo_compiling() and _HAS_GUARDS:
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        return guard_scalar(number)
    return number


def constant_in(module: Any, name: str) -> Any:
    """As `constant`, for a number not yet read. The program then checks it far more quickly."""
    before = fix_floats(True)
    number = getattr(module, name)
    number = None if number is None else constant(number)
    fix_floats(before)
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


def takes_sites() -> bool:
    """Of the compiler, while it traces."""
    return _COMPILES_WHOLE and compiler_takes_counts()


@uncompiled
def between_graphs(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def uses_sites(function: Function) -> Function:
    """Marks an entry that the compiler takes whole or not at all.

    Without `fullgraph` it would break the graph at each count of sites, compile every function on the way
    there by itself, and soon give up. So it breaks the graph here, once.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        # This must name `torch`, or the compiler would pass over it and go on into `function`.
        if torch.compiler.is_dynamo_compiling() and not takes_sites():
            return between_graphs(function, *args, **kwargs)
        return function(*args, **kwargs)

    # The compiler allows each code object only a few variants, so the wrappers must not share one.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(Function, functools.wraps(function)(call))

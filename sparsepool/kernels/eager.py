"""Keeping torch.compile out of code that caches tables and calls kernels.

Torch's public `disable` would do, but it takes seconds to import the compiler and slows every call.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


@torch._disable_dynamo
def call_eagerly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """End the graph that is being compiled, and call `function` outside it."""
    return function(*args, **kwargs)


def eager(function: Function) -> Function:
    """Mark an entry point. The busiest layers do the same by hand, to spare the wrapper's time."""

    def call(*args: Any, **kwargs: Any) -> Any:
        # This must name `torch`, or the compiler would pass over it and go on into `function`.
        if torch.compiler.is_dynamo_compiling():
            return call_eagerly(function, *args, **kwargs)
        return function(*args, **kwargs)

    # The compiler allows each code object only a few variants, so the wrappers must not share one.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(Function, functools.wraps(function)(call))

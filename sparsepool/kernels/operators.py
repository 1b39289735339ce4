"""Registers a function with torch as an operator, and calls it directly when nothing traces.

An 11-argument call costs 1.4 microseconds directly, 5.8 through a `Library` and 21 as a `custom_op`.
"""

import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from sparsepool.kernels import schema
from sparsepool.kernels.backends import serves
from sparsepool.kernels.internals import (
    compiler_on_watch,
    dispatch_modes,
    empty_on,
    empty_on_cpu,
    in_forward_mode,
    intercept,
    prepare_inductor,
    uncompiled,
)
from sparsepool.kernels.tracing import exporting_to_onnx, tracing, transforming

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_LIBRARY = torch.library.Library("sparsepool", "DEF")
OPERATORS: dict[str, "Operator"] = {}


def with_twin(twin: Callable[..., Result]) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Decorates a kernel's call, so that `twin` stands in where no kernel serves the first argument."""

    def decorate(kernel: Callable[..., Result]) -> Callable[..., Result]:
        @functools.wraps(kernel)
        def run(*args: Any) -> Result:
            return kernel(*args) if serves(args[0]) and not transforming() else twin(*args)

        return run

    return decorate


class Operator(Generic[Parameters, Result]):
    """`run` computes, unseen by autograd and the compilers. A call takes whichever way they need."""

    def __init__(
        self, run: Callable[..., Result], fake: Callable, standard: Callable, writes: Sequence[str]
    ) -> None:
        self.run, self._standard, self.name = run, standard, run.__name__
        self._defaults = [(name, each.default) for name, each in inspect.signature(run).parameters.items()]
        annotations = typing.get_type_hints(run)
        self.result_type = annotations.pop("return")
        declarations = schema.marked_written(schema.declared(annotations), writes)
        self.arguments_of = schema.nester(declarations, schema.layout_of(annotations.values()))
        self._run_uncompiled = uncompiled(run)
        self.recorded: Callable[..., Result] = run  # See derivatives.py.

        results = ", ".join("Tensor" for _ in getattr(self.result_type, "_fields", "" if writes else "1"))
        _LIBRARY.define(f"{self.name}({', '.join(declarations)}) -> ({results})")
        self.registered = getattr(torch.ops.sparsepool, self.name).default
        _LIBRARY.impl(self.name, self._dispatched, "CompositeExplicitAutograd")
        torch.library.register_fake(self.registered, functools.partial(self._faked, fake), lib=_LIBRARY)
        intercept(self.registered, self._past_dispatcher)
        OPERATORS[self.name] = self

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        values: tuple = args
        if kwargs or len(args) < len(self._defaults):
            values = (*args, *[kwargs.pop(name, default) for name, default in self._defaults[len(args) :]])
            if kwargs:
                raise TypeError(f"{self.name} has no further argument named {', '.join(kwargs)}.")
        if not tracing():
            return self.recorded(*values)
        if transforming():
            return self.run(*values)
        if exporting_to_onnx():
            return self._standard(*values)
        return self.result_of(self.registered(*schema.flattened(values)))

    def register_autograd(self, backward: Callable, setup_context: Callable) -> None:
        torch.library.register_autograd(self.registered, backward, setup_context=setup_context, lib=_LIBRARY)

    def _past_dispatcher(self, dispatch: Callable, *flat: Any, **named: Any) -> Any:
        """A compiled program runs on plain tensors with gradients off, where torch has nothing to add."""
        is_plain = not named and type(flat[0]) is torch.Tensor and not flat[0].is_meta
        if is_plain and not (torch.is_grad_enabled() or dispatch_modes() or tracing()):
            return self._dispatched(*flat)
        return dispatch(*flat, **named)

    def result_of(self, flat: Any) -> Result:
        return schema.with_none(flat, self.result_type)

    def _faked(self, fake: Callable, *flat: Any) -> Any:
        prepare_inductor()
        return schema.without_none(fake(*self.arguments_of(flat)), functools.partial(empty_on, "cpu"))

    def _dispatched(self, *flat: Any) -> Any:
        if in_forward_mode():
            raise RuntimeError("an exported program has no forward-mode derivative; use the model itself.")
        # The compiler would follow a call between two graphs in here.
        run = self.run if compiler_on_watch() is None else self._run_uncompiled
        return schema.without_none(run(*self.arguments_of(flat)), empty_on_cpu)


def operator(
    *,
    fake: Callable,
    twin: Callable | None = None,
    standard: Callable | None = None,
    writes: Sequence[str] = (),
) -> Callable[[Callable[Parameters, Result]], Operator[Parameters, Result]]:
    """Decorates an annotated function that returns new tensors: one, or a named tuple of them.

    Args:
        fake: gives results of the right shapes without computing them.
        twin: computes the same in plain torch, if the function calls a kernel.
        standard: computes the same in what ONNX can express, with no host read. By default the twin.
        writes: the tensors that it changes, by their names in the schema. It then returns nothing.
    """

    def decorate(run: Callable[Parameters, Result]) -> Operator[Parameters, Result]:
        return Operator(with_twin(twin)(run) if twin else run, fake, standard or twin or run, writes)

    return decorate


def unknown_size(least: int = 0) -> Any:
    """For a fake: a size that only the values tell."""
    return torch.library.get_ctx().new_dynamic_size(min=least)

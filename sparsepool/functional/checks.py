"""Checks of the arguments that several operators share."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from sparsepool.kernels.backends import KERNEL_DTYPES
from sparsepool.tensor import SparseTensor


def check_floats(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a floating-point tensor.")
    if not value.is_floating_point():
        raise TypeError(f"{name} is {value.dtype}; expected a floating-point tensor.")
    if value.layout is not torch.strided:
        raise TypeError(f"{name} has the layout {value.layout}; expected a dense tensor.")
    return value


def features_of(name: str, value: Any) -> Tensor:
    """A sparse tensor's features, or a plain tensor itself."""
    return check_floats(name, value.features if isinstance(value, SparseTensor) else value)


def check_device(name: str, value: Tensor, owner: str, expected: Tensor) -> None:
    if value.device != expected.device:
        raise ValueError(f"{name} is on {value.device}; expected {expected.device}, the device of {owner}.")


def check_vector(name: str, value: Any, channels: int, x: Tensor) -> Tensor | None:
    """An optional value for each channel, in a form that a kernel can read beside the rows `x`."""
    if value is None:
        return None
    if not isinstance(value, Tensor) or (value.dtype not in KERNEL_DTYPES and value.dtype is not x.dtype):
        raise TypeError(f"{name} is {check_floats(name, value).dtype}; expected {x.dtype}, the type of x.")
    if value.shape != (channels,):
        raise ValueError(f"{name} is {list(value.shape)}; expected [{channels}], one for each channel.")
    check_device(name, value, "x", x)
    return value.contiguous()


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}.")
    return value


def check_number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    if not isinstance(
        value, float | int | numbers.Real
    ):  # The abstract class is slow to test, so it is last.
        raise TypeError(f"{name} is {value!r}; expected a number.")
    if not (least <= float(value) <= most and math.isfinite(value)):
        raise ValueError(f"{name} is {value}; expected a finite number{_range(least, most)}.")
    return float(value)


def check_integer(name: str, value: Any, least: int = -(2**63), most: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | numbers.Integral):
        raise TypeError(f"{name} is {value!r}; expected an integer.")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} is {value}; expected an integer{_range(least, most)}.")
    return int(value)


def _range(least: float, most: float) -> str:
    bounds = [
        f"{words} {bound}" for words, bound in [("at least", least), ("at most", most)] if abs(bound) < 2**62
    ]
    return f" of {' and '.join(bounds)}" if bounds else ""

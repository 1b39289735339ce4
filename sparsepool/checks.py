"""Checks of the arguments that several functions share."""

import numbers
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from sparsepool.kernels.backends import KERNEL_DTYPES
from sparsepool.kernels.tables import INT32
from sparsepool.kernels.tracing import constant, fails, tracing

INT64 = range(-(2**63), 2**63)
FLOATS = KERNEL_DTYPES | {torch.float64}
_FLOAT32_MAX = torch.finfo(torch.float32).max


def check_tensor(name: str, value: Any) -> Tensor:
    """A tensor whose values can be read."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a tensor.")
    if value.layout != torch.strided:
        raise TypeError(f"{name} has the layout {value.layout}; expected a dense tensor.")
    if value.is_meta:
        raise ValueError(f"{name} is on meta; expected a device that holds its values.")
    return value


def check_floats(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a floating-point tensor.")
    if value.dtype not in FLOATS:
        raise TypeError(f"{name} is {value.dtype}; expected a floating-point tensor of 16 to 64 bits.")
    if value.layout is not torch.strided:
        check_tensor(name, value)
    return value


def check_dtype(dtype: Any) -> torch.dtype | None:
    """The type of a layer's parameters."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype in FLOATS):
        raise TypeError(f"dtype is {dtype!r}; expected a floating-point type of 16 to 64 bits.")
    return dtype


def check_device(name: str, value: Tensor, owner: str, expected: Tensor) -> None:
    if value.device != expected.device:
        raise ValueError(f"{name} is on {value.device}; expected {expected.device}, the device of {owner}.")


def check_channels(name: str, channels: int) -> int:
    if isinstance(channels, int) and channels >= INT32.stop:
        raise ValueError(f"{name} has {channels} channels; expected under 2^31.")
    return channels


def check_vector(name: str, value: Any, channels: int, x: Tensor) -> Tensor | None:
    """An optional value for each channel, in a form that a kernel can read beside the rows `x`."""
    if value is None:
        return None
    if not isinstance(value, Tensor) or (value.dtype not in KERNEL_DTYPES and value.dtype is not x.dtype):
        raise TypeError(f"{name} is {check_floats(name, value).dtype}; expected {x.dtype}, the type of x.")
    if value.shape != (channels,):
        raise ValueError(f"{name} is {list(value.shape)}; expected [{channels}], one for each channel.")
    if value.device != x.device or value.layout is not torch.strided:
        check_device(name, check_floats(name, value), "x", x)
    return value.contiguous()


def check_module(name: str, value: Any) -> torch.nn.Module:
    if not isinstance(value, torch.nn.Module):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a torch.nn.Module.")
    return value


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}.")
    return value


def check_number(name: str, value: Any, least: float = -_FLOAT32_MAX, most: float = _FLOAT32_MAX) -> float:
    """The kernels take numbers in float32, so that is the widest range."""
    # The abstract class is slow to test, so it is last.
    if not isinstance(value, float | int | numbers.Real):
        raise TypeError(f"{name} is {value!r}; expected a number.")
    value = constant(value) if isinstance(value, float) else value
    if not least <= (value if isinstance(value, int) else float(value)) <= most:
        raise ValueError(f"{name} is {value}; expected a finite number from {least:g} to {most:g}.")
    return float(value)


def check_integer(name: str, value: Any, least: int = INT32[0], most: int = INT32[-1]) -> int:
    """Use the result: it is Python's own integer, which cannot overflow as NumPy's do."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; expected an integer.")
    if not least <= number <= most:
        raise ValueError(f"{name} is {number}; expected an integer from {least} to {most}.")
    return number


def check_size(name: str, value: Any, least: int = INT32[0], most: int = INT32[-1]) -> int:
    """As `check_integer`, but in a traced program a symbol stays one, so that it may differ at each call."""
    if tracing() and isinstance(value, int | torch.SymInt) and not isinstance(value, bool):
        if fails(value >= least):
            raise ValueError(f"{name} is {value}; expected an integer from {least} to {most}.")
        return value  # type: ignore[return-value]
    return check_integer(name, value, least, most)


def check_groups(in_channels: Any, out_channels: Any, groups: Any) -> tuple[int, int, int]:
    """A convolution's channel counts, and a number of groups that divides both."""
    in_channels = check_integer("in_channels", in_channels, 1)
    out_channels = check_integer("out_channels", out_channels, 1)
    groups = check_integer("groups", groups, 1)
    if in_channels % groups or out_channels % groups:
        raise ValueError(f"groups is {groups}; expected a divisor of both {in_channels} and {out_channels}.")
    return in_channels, out_channels, groups

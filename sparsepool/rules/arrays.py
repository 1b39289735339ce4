"""Taking NumPy arrays and tensors alike."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsepool.checks import check_tensor


def as_tensor(name: str, value: Any) -> Tensor:
    """A tensor of real numbers as it is, or a copy of such an array, whatever its strides and byte order."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        return torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("="), order="C"))
    if not isinstance(value, Tensor) or value.is_complex():
        found = value.dtype if isinstance(value, Tensor | np.ndarray) else f"a {type(value).__name__}"
        raise TypeError(f"{name} is {found}; expected an array or tensor of real numbers.")
    return check_tensor(name, value)


def as_integers(name: str, value: Any) -> Tensor:
    """As `as_tensor`, in int32 if it came so and else in int64."""
    tensor = as_tensor(name, value)
    if tensor.is_floating_point() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} is {value.dtype}; expected integers.")
    return tensor if tensor.dtype == torch.int32 else tensor.long()

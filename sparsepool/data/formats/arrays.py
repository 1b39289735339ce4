"""NumPy's files, and arrays with no header at all."""

from __future__ import annotations

from pathlib import Path
from tokenize import TokenError

import numpy as np

from .columns import Table
from .headerless import LABEL_LAST, name_by_content


def read_npy(path: Path) -> Table:
    array = load(path)
    if array.dtype.names and array.ndim == 1:
        numeric = [name for name in array.dtype.names if array.dtype[name].base.kind in "biuf"]
        return Table({name: array[name] for name in numeric})
    if array.ndim != 2 or array.dtype.kind not in "iuf":
        raise ValueError(f"expected numbers of shape [points, columns], found {array.dtype} {array.shape}")
    return Table(name_by_content(array, seven=LABEL_LAST))


def holds_labels(path: Path) -> bool:
    """Whether a NumPy file is a plain list of integers."""
    try:
        array = _mapped(path)
    except ValueError:
        return False
    return array.ndim == 1 and array.dtype.kind in "iu"


def load(path: Path) -> np.ndarray:
    return np.array(_mapped(path))


def load_raw(path: Path, dtype: str) -> np.ndarray:
    size, item = path.stat().st_size, np.dtype(dtype).itemsize
    if size % item:
        raise ValueError(
            f"{path.name} is truncated, or of another kind: {size:,} bytes are no multiple of {item}"
        )
    return np.fromfile(path, dtype)


def _mapped(path: Path) -> np.ndarray:
    try:
        # Mapping checks the header's promise against the file's size before anything is allocated.
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError, OverflowError, SyntaxError, TypeError, TokenError) as error:
        raise ValueError(f"{path.name} is truncated, or no plain NumPy array ({error})") from None

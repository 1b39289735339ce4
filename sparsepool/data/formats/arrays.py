"""Bare arrays: KITTI's and nuScenes' sweeps, SemanticKITTI's labels, and NumPy's files."""

from __future__ import annotations

from pathlib import Path
from tokenize import TokenError

import numpy as np

from .columns import RGB, XYZ, Columns, name_by_content


def read_sweep(path: Path) -> Columns:
    names = [*XYZ, "intensity"]
    if path.name.lower().endswith(".pcd.bin"):
        names.append("ring")
    return dict(zip(names, _read_raw(path, "<f4", len(names)).T, strict=True))


def read_sweep_labels(path: Path) -> np.ndarray:
    return _read_raw(path, "<u4", 1)[:, 0] & 0xFFFF  # the high half numbers the instance


def read_npy(path: Path) -> Columns:
    array = load(path)
    if array.dtype.names and array.ndim == 1:
        return {name: array[name] for name in array.dtype.names if array.dtype[name].base.kind in "biuf"}
    if array.ndim != 2 or array.dtype.kind not in "iuf":
        raise ValueError(f"expected numbers of shape [points, columns], found {array.dtype} {array.shape}")
    return name_by_content(array, seven=(*RGB, "label"))


def load(path: Path) -> np.ndarray:
    try:
        # Mapping checks the header's promise against the file's size before anything is allocated.
        return np.array(np.lib.format.open_memmap(path, mode="r"))
    except (ValueError, EOFError, OverflowError, SyntaxError, TypeError, TokenError) as error:
        raise ValueError(f"{path.name} is truncated, or no plain NumPy array ({error})") from None


def _read_raw(path: Path, dtype: str, width: int) -> np.ndarray:
    size, row = path.stat().st_size, np.dtype(dtype).itemsize * width
    if size % row:
        raise ValueError(
            f"{path.name} is truncated, or of another kind: {size:,} bytes are no multiple of {row}"
        )
    return np.fromfile(path, dtype).reshape(-1, width)

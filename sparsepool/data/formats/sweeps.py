"""Bare float32 rows in a `.bin` file, which does not say how long a row is."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from .arrays import load_raw
from .columns import Table
from .headerless import name_triples, named

_WIDTHS = range(3, 17)
_SAMPLE = 1 << 14  # values that the width is judged by, from each of a few places
_BINS = 8


def read(path: Path, usual_width: int) -> Table:
    """x, y and z, then colours or normals if the values are such, or else an intensity."""
    values = load_raw(path, "<f4")
    if _share_unlike_measurements(_middle(values)) > 0.1:
        raise ValueError("it holds no float32 points. It may hold labels, a mask or float64")
    width = _find_width(values, usual_width)
    if len(values) % width:
        raise ValueError(
            f"it is truncated, or of another kind: {values.nbytes:,} bytes are no multiple of {4 * width}"
        )
    table = values.reshape(-1, width)
    if width == 5 and path.name.lower().endswith(".pcd.bin"):
        return Table(named(table, ("intensity", "ring")))
    is_padded = width > 4 and not table[:, 4:6].any()  # An intensity and zeros would pass for shades of red.
    return Table(
        named(table, (() if is_padded else name_triples(table[:, 3:])) or ("intensity",)[: width - 3])
    )


def holds_integers(path: Path) -> bool:
    """Whether a file starts with labels or a mask. Read as float32, small integers are absurdly small."""
    return _share_unlike_measurements(np.fromfile(path, "<f4", min(1024, path.stat().st_size // 4))) > 0.9


def _share_unlike_measurements(values: np.ndarray) -> float:
    sizes = np.abs(values[(values != 0) & np.isfinite(values)])
    return float(((sizes < 1e-15) | (sizes > 1e15)).mean()) if len(sizes) else 0.0


def _middle(values: np.ndarray) -> np.ndarray:
    start = max(len(values) // 2 - _SAMPLE, 0)
    return values[start : start + 2 * _SAMPLE]


def _find_width(values: np.ndarray, usual: int) -> int:
    """The usual width, unless the values repeat their pattern at another.

    Each column has its own distribution, and a wrong width mixes them. So the true width and its multiples
    give the greatest chi-squared between a value's column and its quantile.
    """
    is_used = np.isfinite(values)
    # A sensor's missing returns are rows of 0, and may come at regular steps.
    is_zero = (values == 0)[: len(values) // usual * usual].reshape(-1, usual)
    is_used[: is_zero.size] &= ~np.logical_and.reduce(list(is_zero.T)).repeat(usual)
    places = np.flatnonzero(is_used)
    blocks = np.array_split(places, 4)
    places = np.concatenate([block[: _SAMPLE // 4] for block in blocks])
    if not len(places):
        return usual
    sample = values[places]
    bins = np.searchsorted(np.quantile(sample, np.arange(1, _BINS) / _BINS), sample)

    def score(width: int) -> float:
        counts = np.bincount(places % width * _BINS + bins, minlength=width * _BINS).reshape(width, _BINS)
        expected = counts.sum(axis=1, keepdims=True) * counts.sum(axis=0) / len(sample)
        chance = (width - 1) * (_BINS - 1)
        return float(((counts - expected) ** 2 / np.maximum(expected, 1e-9)).sum()) - chance

    scores = {width: score(width) for width in _WIDTHS}
    best = max(scores.values())
    noise = 5 * np.sqrt(2 * max(_WIDTHS) * _BINS)
    return next(width for width in (usual, *_WIDTHS) if scores[width] >= 0.85 * best - noise)

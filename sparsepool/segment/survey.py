"""One pass over all files before training. It finds their faults, and makes them quick to draw from."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .processes import progress
from .scans import CHANNELS, Scan, extent, load_labelled
from .tiles import tiles

_PIECE_POINTS = 2_000_000  # The most that one crop has to search.
_BYTES_AT_ONCE = 200_000_000  # A compressed file grows twenty times as it is read.


class Summary(NamedTuple):
    path: Path
    points: int
    extent: float
    inputs: tuple[str, ...]
    labels: Counter[int]
    intensity: tuple[float, float]  # mean and variance
    pieces: list[slice]  # of the rows, each an upright tile
    kept: Scan | None

    def scan(self) -> Scan:
        return load_labelled(self.path) if self.kept is None else self.kept


def survey(paths: Sequence[Path], threads: int, cache_bytes: float) -> list[Summary]:
    """Read every scan. The first stay in memory, and of the rest those too slow to read again go to disk."""
    threads = min(threads, 1 + _BYTES_AT_ONCE // (1 + max(path.stat().st_size for path in paths)))
    summaries = []
    with ThreadPoolExecutor(threads) as pool, progress("reading", len(paths), "scan") as bar:
        for start in range(0, len(paths), threads):
            for summary in pool.map(_summarize, paths[start : start + threads]):
                cache_bytes -= 4 * summary.points * (4 + sum(CHANNELS[name] for name in summary.inputs))
                if cache_bytes < 0:
                    is_large = len(summary.pieces) > 1
                    summary = summary._replace(kept=summary.scan().map(_on_disk) if is_large else None)
                summaries.append(summary)
                bar.update()
    return summaries


def _summarize(path: Path) -> Summary:
    scan = load_labelled(path)
    assert scan.labels is not None
    counts = np.bincount(scan.labels + 1)
    labels = Counter({int(place) - 1: int(counts[place]) for place in counts.nonzero()[0]})
    intensity = scan.inputs.get("intensity", np.zeros(1))
    moments = float(intensity.mean(dtype=np.float64)), float(intensity.var(dtype=np.float64))
    span, sizes = extent(scan), [len(scan.points)]
    if len(scan.points) > _PIECE_POINTS and np.isfinite(span):
        cores = [rows[core] for rows, core in tiles(scan.points, _PIECE_POINTS, voxel_size=0)]
        scan, sizes = scan.take(np.concatenate(cores)), [len(core) for core in cores if len(core)]
    pieces = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
    return Summary(path, len(scan.points), span, tuple(scan.inputs), labels, moments, pieces, scan)


def _on_disk(values: np.ndarray) -> np.ndarray:
    """The file has no name, so not even a killed run leaves it behind."""
    with tempfile.TemporaryFile() as file:
        file.write(np.ascontiguousarray(values).data)
        file.flush()
        return np.asarray(np.memmap(file, values.dtype, "r", shape=values.shape))

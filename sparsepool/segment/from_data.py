"""What the recipe leaves to the data: the classes and their weights, the inputs and the voxel size."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sparsepool.data import SCANNET20, SEMANTICKITTI, Classes
from sparsepool.data.classes import LARGEST_ID
from sparsepool.data.formats import las
from sparsepool.data.layouts import ends_with, is_scannet

from .batches import crop
from .scans import CHANNELS, Scan
from .survey import Summary

_BENCHMARKS = {"scannet20": SCANNET20, "semantickitti": SEMANTICKITTI}
_LAS_NAMES = {
    1: "other", 2: "ground", 3: "low vegetation", 4: "medium vegetation", 5: "high vegetation",
    6: "building", 7: "low noise", 9: "water", 10: "rail", 11: "road", 17: "bridge", 18: "high noise",
}  # fmt: skip
_MOST_CLASSES = 256  # more are likely to be instance numbers


def parse_classes(text: str, paths: Sequence[Path]) -> Classes:
    """A benchmark's name, or ids with optional names: `2=ground,6=building,9`."""
    if text.lower() in _BENCHMARKS:
        return _BENCHMARKS[text.lower()]
    entries = [[word.strip() for word in entry.partition("=")] for entry in text.split(",")]
    if not all(number.isdecimal() for number, _, _ in entries):
        raise ValueError(
            f"--classes must be {', '.join(_BENCHMARKS)} or ids such as 2,6 or 2=ground,6=roof; got {text!r}"
        )
    ids = tuple(int(number) for number, _, _ in entries)
    return Classes(ids, tuple(name or _name(int(number), paths) for number, _, name in entries))


def find_classes(summaries: Sequence[Summary]) -> Classes:
    paths = [summary.path for summary in summaries]
    if all(map(is_scannet, paths)):
        return SCANNET20
    lowest = 1 if all(ends_with(path, ".bin", *las.SUFFIXES) for path in paths) else 0  # 0 is "unlabelled"
    ids = sorted({i for summary in summaries for i in summary.labels if lowest <= i <= LARGEST_ID})
    if not 2 <= len(ids) <= _MOST_CLASSES:
        raise ValueError(
            f"expected 2 to {_MOST_CLASSES} classes in the training scans, found {len(ids)}. "
            "Check their labels, or name the classes with --classes"
        )
    return Classes(tuple(ids), tuple(_name(i, paths) for i in ids))


def _name(number: int, paths: Sequence[Path]) -> str:
    standard = number in _LAS_NAMES and all(ends_with(path, *las.SUFFIXES) for path in paths)
    return _LAS_NAMES[number] if standard else f"class {number}"


def count_classes(summaries: Sequence[Summary], classes: Classes, role: str) -> np.ndarray:
    """The points of each class. There must be some."""
    labels = sum((summary.labels for summary in summaries), Counter[int]())
    places = classes.index(np.array(list(labels), np.int64))
    counts = np.bincount(places + 1, list(labels.values()), len(classes) + 1)[1:]
    if not counts.any():
        raise ValueError(
            f"no point of the {role} scans is in one of the classes {_listed(classes.ids)}; "
            f"their labels are {_listed(sorted(labels))}. See --classes"
        )
    return counts


def _listed(ids: Sequence[int]) -> str:
    return ",".join(map(str, ids[:24])) + (",..." if len(ids) > 24 else "")


def class_weights(choice: str, counts: np.ndarray) -> np.ndarray:
    if choice == "none":
        return np.ones(len(counts))
    if choice == "balanced":
        # Bounded, so that a class of a few points cannot swamp the rest. The mean over points is 1.
        shares = counts / counts.sum()
        weights = np.maximum(shares, 1e-3) ** -0.5
        return weights / (weights @ shares)
    try:
        weights = np.array([float(word) for word in choice.split(",")])
    except ValueError:
        weights = np.empty(0)
    if len(weights) != len(counts) or not (weights.min() >= 0 and 0 < weights.max() < math.inf):
        raise ValueError(
            f"--class-weights must be none, balanced or {len(counts)} numbers from 0 up, got {choice!r}"
        )
    return weights


def find_inputs(summaries: Sequence[Summary]) -> tuple[str, ...]:
    """Those that all scans have."""
    return tuple(name for name in CHANNELS if all(name in summary.inputs for summary in summaries))


def intensity_scale(summaries: Sequence[Summary]) -> tuple[float, float]:
    """The mean and the standard deviation. Every sensor has its own unit."""
    means, variances = np.array([summary.intensity for summary in summaries]).T
    return float(means.mean()), math.sqrt(variances.mean() + means.var()) or 1.0


def find_voxel_size(scan: Scan) -> float:
    """The least of 0.001, 0.002, 0.005, 0.01, ... at which a voxel holds 1.5 different points on average."""
    # Repeats go before the crop: some sensors put every missed return at the origin, enough to fill it.
    _, distinct = np.unique(scan.points, axis=0, return_index=True)
    points = crop(scan.take(np.sort(distinct)), 20_000, np.random.default_rng(0)).points
    for size in (float(f"{digit}e{power}") for power in range(-3, 4) for digit in (1, 2, 5)):
        if 1.5 * len(np.unique(np.floor(points / size), axis=0)) <= len(points):
            return size
    raise ValueError("the first training scan has too few points to choose a voxel size. Give --voxel-size")

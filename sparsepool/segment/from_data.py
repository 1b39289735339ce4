"""What the recipe leaves to the data: the unit, the inputs, the voxel size and the classes' weights."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sparsepool.data import Classes
from sparsepool.data.layouts import is_scannet

from .description import Description
from .fine_tuning import same_voxel_size
from .fitting import check_present
from .recipe import NETWORKS, UNET34, Recipe
from .sampling import column, distinct, landmarks
from .scans import CHANNELS
from .segmenter import Segmenter
from .survey import Summary
from .units import conversion

_SCANNET_VOXEL, _ROOM_SPACINGS, _ROOM_WIDTH = 0.02, (0.002, 0.03), 50  # in metres
_WIDTHS, _WIDEST = (4, 16), 64  # in voxels; see `Surroundings.heights`


def describe(
    recipe: Recipe, classes: Classes, train: list[Summary], val: list[Summary], source: Segmenter | None
) -> Description:
    """A run that starts from the model `source` keeps its network and its features."""
    unit = _find_unit(train)
    typical = _typical_scan(train, unit)
    inputs = find_inputs(train + val) if recipe.inputs is None else recipe.inputs
    for summary in train:
        check_present(summary.profile, set(inputs) - set(source.description.blank if source else ()))
    points, voxel_size = _largest_piece(typical, unit), recipe.voxel_size
    if voxel_size is None and source:
        unit = unit or source.description.unit
        voxel_size = same_voxel_size(source, typical.scan(), unit)
    elif voxel_size is None:
        like_scannet = recipe.model == UNET34.model and are_rooms(train)
        voxel_size = _SCANNET_VOXEL / (unit or 1) if like_scannet else find_voxel_size(points)

    scaled = source.description.scales if source else [name for name in inputs if name not in CHANNELS]
    found: dict[str, Any] = {
        "classes": classes,
        "voxel_size": voxel_size,
        "unit": unit,
        "spacing": find_spacing(train, unit) or voxel_size,
        "scales": {name: _find_scale(train, name) for name in scaled},
    }
    if source:
        blank = [name for name in source.description.blank if name not in find_inputs(train)]
        return replace(source.description, blank=tuple(blank), **found)
    widths = _find_widths(points, recipe.crop, voxel_size)
    return Description(
        NETWORKS.get(recipe.model), inputs=inputs, minima=widths, planes=widths, offsets=True, **found
    )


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


def _find_unit(summaries: Sequence[Summary]) -> float | None:
    """The first that a scan names."""
    return next((summary.units.horizontal for summary in summaries if summary.units), None)


def find_inputs(summaries: Sequence[Summary]) -> tuple[str, ...]:
    """Those that all scans have."""
    return tuple(name for name in CHANNELS if all(name in summary.profile.inputs for summary in summaries))


def _find_scale(summaries: Sequence[Summary], name: str) -> tuple[float, float]:
    """The mean and the standard deviation of an input."""
    means, variances = np.array([summary.profile.moments.get(name, (0, 0)) for summary in summaries]).T
    return float(means.mean()), math.sqrt(variances.mean() + means.var()) or 1.0


def _typical_scan(summaries: Sequence[Summary], unit: float | None) -> Summary:
    """The one whose spacing is the median."""
    ranked = sorted(
        (each for each in summaries if each.pieces), key=lambda each: _spacing(each, unit) or math.inf
    )
    return ranked[(len(ranked) - 1) // 2]


def find_spacing(summaries: Sequence[Summary], unit: float | None) -> float | None:
    return _spacing(_typical_scan(summaries, unit), unit)


def _spacing(summary: Summary, unit: float | None) -> float | None:
    return summary.profile.spacing and summary.profile.spacing * float(conversion(summary.units, unit)[0])


def _largest_piece(summary: Summary, unit: float | None) -> np.ndarray:
    """Its points, in the run's unit."""
    piece = max(summary.pieces, key=lambda rows: rows.stop - rows.start)
    return summary.scan().points[piece] * conversion(summary.units, unit)


def find_voxel_size(points: np.ndarray) -> float:
    """The least of 0.001, 0.002, 0.005, 0.01, ... at which a voxel holds 1.5 different points on average."""
    points = points[column(points, landmarks(points, 1)[0], 20_000)]
    for size in (float(f"{digit}e{power}") for power in range(-3, 4) for digit in (1, 2, 5)):
        if 1.5 * len(distinct(np.round((points - points[0]) / size))) <= len(points):
            return size
    raise ValueError("the training scans have too few points to choose a voxel size. Give --voxel-size")


def are_rooms(summaries: Sequence[Summary]) -> bool:
    """Whether the scans are ScanNet's, or as dense and as small. A sweep may be as dense, but is wider."""
    if all(isinstance(each.source, Path) and is_scannet(each.source) for each in summaries):
        return True
    width = np.median([(each.profile.extents * conversion(each.units, 1))[:2].max() for each in summaries])
    return (
        _ROOM_SPACINGS[0] <= (find_spacing(summaries, 1) or 0) <= _ROOM_SPACINGS[1] and width <= _ROOM_WIDTH
    )


def _find_widths(points: np.ndarray, crop: int, voxel_size: float) -> tuple[int, ...]:
    """Of the columns. The widest only if three fit a crop, or it would see more in use than in training."""
    width = np.ptp(points[column(points, landmarks(points, 1)[0], crop), :2], axis=0).max() / voxel_size
    return (*_WIDTHS, _WIDEST) if width >= 3 * _WIDEST else _WIDTHS

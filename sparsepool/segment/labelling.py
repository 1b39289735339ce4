"""Probabilities for every point of a scan, however large."""

import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from sparsepool.data import Units

from .fitting import Fit, Profile, fit, is_spaced_alike
from .sampling import column, landmarks
from .scans import Scan
from .segmenter import Segmenter
from .settings import Inference
from .tiles import tiles
from .units import conversion, parse_units

Item = TypeVar("Item")

_TRIAL_POINTS = 50_000
_CLEARLY = 1.2  # times the surprise. Most runs are in metres, so a near tie goes to those.


def label(model: Segmenter, scan: Scan, dtype: torch.dtype, inference: Inference) -> np.ndarray:
    """Each point's place among the model's classes."""
    places = np.empty(len(scan.points), np.int32)
    for rows, probabilities in by_tile(model, scan, dtype, inference):
        places[rows] = probabilities.argmax(1).cpu().numpy()
    return places


def by_tile(
    model: Segmenter, scan: Scan, dtype: torch.dtype, inference: Inference
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Some of the scan's rows and their probabilities, until each row has come once."""
    if not len(scan.points):
        return
    fitted = fit_scan(model, scan, inference.run_unit)
    voxel_size = model.description.voxel_size / fitted.scale[0]  # in the scan's own unit
    model.eval()
    parts = (
        (fitted.apply(scan.take(rows)), rows[core], np.flatnonzero(core))
        for rows, core in tiles(scan.points, inference.tile_points, voxel_size)
    )
    for part, rows, kept in one_ahead(parts) if next(model.parameters()).is_cuda else parts:
        probabilities = _probabilities(model, part, dtype, inference.votes)
        yield rows, probabilities.index_select(0, torch.from_numpy(kept).to(probabilities.device))


def one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """A thread makes the next item while the caller works on this one. No item may be None."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item


def fit_scan(model: Segmenter, scan: Scan, run_unit: str | None = None) -> Fit:
    """`run_unit` is what the user says of a run that names no unit."""
    description = model.description
    theirs = parse_units(run_unit) if description.unit is None else Units(description.unit, description.unit)
    if scan.units and theirs:
        scale = conversion(scan.units, 1) / conversion(theirs, 1)
        return fit(description, Profile.of(scan, measure_spacing=False), scale)

    profile, scale = Profile.of(scan), conversion(scan.units, 1)
    if (scale != 1).any():  # The run names no unit: its scans were in metres, or else like this one.
        scales = [each for each in (scale, np.ones(3)) if is_spaced_alike(description, profile, each)]
        fits = [fit(description, profile, each) for each in scales]
        if len(fits) == 2:
            return _likelier(model, scan, *fits)
        if fits:
            return fits[0]
    return fit(description, profile._replace(spacing=None) if scan.stated else profile, scale)


def _likelier(model: Segmenter, scan: Scan, in_metres: Fit, as_it_is: Fit) -> Fit:
    """Metres, unless the scan as it is lies clearly nearer to what the batch norms saw in training."""
    part = scan.take(column(scan.points, landmarks(scan.points, 1)[0], _TRIAL_POINTS))
    before = model.state_dict()

    def surprise(fitted: Fit) -> float:
        trial = deepcopy(model).train()
        _probabilities(trial, fitted.apply(part), torch.float32, 1)
        after, total = trial.state_dict(), 0.0
        for norm in (name.removesuffix("mean") for name in after if name.endswith("running_mean")):
            moved = (after[f"{norm}mean"] - before[f"{norm}mean"]).abs()
            total += float((moved / (before[f"{norm}var"] + 1e-5).sqrt()).mean())
        return total

    is_alike = _CLEARLY * surprise(as_it_is) < surprise(in_metres)
    if is_alike and in_metres.scale[0] == 1:  # Tall trees surprise them much as a z in feet does.
        raise ValueError(
            f"{scan.name}: its z is not in metres, and the run names no unit. "
            "State the training scans' with --run-unit, such as m or m,ft"
        )
    warnings.warn(
        f"the run names no unit, and seems to be in {'that of the scans' if is_alike else 'metres'}. "
        "To be sure, state its unit with --run-unit",
        stacklevel=2,
    )
    return as_it_is if is_alike else in_metres


@torch.no_grad()
def _probabilities(model: Segmenter, scan: Scan, dtype: torch.dtype, votes: int) -> Tensor:
    device = next(model.parameters()).device
    inputs = {name: torch.from_numpy(scan.inputs[name]).to(device) for name in model.description.inputs}
    return model.probabilities(torch.from_numpy(scan.points).to(device), inputs, dtype, votes)

"""Whether a scan suits a model, and the changes of unit and range that make it."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .description import Description
from .sampling import spacing
from .scans import CHANNELS, Scan

# Turned and stretched, a batch of such scans stays inside the library's largest grid.
_MOST_VOXELS_ACROSS = 400_000
_FEWEST_TO_JUDGE = 1000  # points
_ANOTHER_UNIT = 30  # times the training scans' spacing, or the size of a field's values
_ANOTHER_SENSOR = 3  # times the size of the training scans' intensities


class Profile(NamedTuple):
    """What `fit` needs to know of a scan."""

    name: str
    points: int
    extents: np.ndarray  # along x, y and z
    spacing: float | None  # None where the unit is beyond doubt
    moments: dict[str, tuple[float, float]]  # the mean and the variance of each input of one channel
    inputs: tuple[str, ...]

    @staticmethod
    def of(scan: Scan, *, measure_spacing: bool = True) -> "Profile":
        with np.errstate(all="ignore"):  # Absurd coordinates overflow, and `fit` refuses them.
            extents = np.array([np.ptp(axis) if len(axis) else 0 for axis in scan.points.T])
            apart = spacing(scan.points) if measure_spacing and len(scan.points) else None
        if apart and (width := extents[:2].max()):
            apart = min(apart, width)  # In degrees, a whole scan is narrower than a step in z.
        moments = {name: _moments(values) for name, values in scan.inputs.items() if values.shape[1] == 1}
        return Profile(scan.name, len(scan.points), extents, apart, moments, tuple(scan.inputs))


class Fit(NamedTuple):
    scale: np.ndarray  # of x, y and z
    gain: float  # of the intensity
    blank: tuple[str, ...]  # the inputs to fill in

    def apply(self, scan: Scan) -> Scan:
        inputs = dict(scan.inputs)
        if self.gain != 1:
            inputs["intensity"] = inputs["intensity"] * np.float32(self.gain)
        for name in self.blank:  # Return 0 of 0 is both the first and the last.
            inputs[name] = np.full((len(scan.points), CHANNELS[name]), name == "returns", np.float32)
        points = scan.points if (self.scale == 1).all() else scan.points * self.scale
        return scan._replace(points=points, inputs=inputs)


def fit(description: Description, profile: Profile, scale: np.ndarray) -> Fit:
    """Refuse a scan that the model would label wrongly. `scale` takes it to the run's unit."""
    absent = [name for name in description.inputs if name not in profile.inputs]
    check_present(profile, [name for name in absent if name not in description.blank])
    if not is_spaced_alike(description, profile, scale):
        assert profile.spacing is not None
        raise ValueError(
            f"{profile.name}: its points lie {profile.spacing * scale[0]:.2g} apart, and the model is "
            f"made for a spacing of about {description.spacing:.2g}. State the scan's unit with --unit"
        )
    if not (span := (profile.extents * scale).max()) / description.voxel_size <= _MOST_VOXELS_ACROSS:
        raise ValueError(
            f"{profile.name}: its points span {span:g}, which is over {_MOST_VOXELS_ACROSS:,} voxels of "
            f"{description.voxel_size:g}. Look for stray points or another unit, or cut it into tiles"
        )
    gain = 1.0
    for name in description.scales.keys() - absent:
        mean, variance = profile.moments[name]
        size, usual = math.sqrt(mean**2 + variance), math.hypot(*description.scales[name])
        if name == "intensity":
            gain = float(intensity_gain(description, torch.tensor(size)))
        elif profile.points > _FEWEST_TO_JUDGE and not _is_within(size / usual, _ANOTHER_UNIT):
            raise ValueError(
                f"{profile.name}: its values of {name} are about {size:.2g} in size, and the training scans' "
                f"{usual:.2g}. Bring them to the same range"
            )
    return Fit(scale, gain, tuple(absent))


def check_present(profile: Profile, inputs: Iterable[str]) -> None:
    if missing := [name for name in inputs if name not in profile.inputs]:
        raise ValueError(
            f"{profile.name}: it has no {' or '.join(missing)}, or 0 throughout, which the model takes. "
            "Choose a model's inputs with train's --inputs"
        )


def is_spaced_alike(description: Description, profile: Profile, scale: np.ndarray) -> bool:
    if profile.spacing is None or profile.points <= _FEWEST_TO_JUDGE:
        return True
    return _is_within(profile.spacing * scale[0] / description.spacing, _ANOTHER_UNIT)


def intensity_gain(description: Description, size: Tensor) -> Tensor:
    """For a model that knows one sensor's range: what brings a scan's root mean square `size` into it."""
    ratio = math.hypot(*description.scales["intensity"]) / size
    return ratio.where((size > 0) & (ratio.log().abs() > math.log(_ANOTHER_SENSOR)), 1)


def _is_within(ratio: float, factor: float) -> bool:
    return 1 / factor <= ratio <= factor


def _moments(values: np.ndarray) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    if not len(finite):
        return 0.0, 0.0
    return float(finite.mean(dtype=np.float64)), float(finite.var(dtype=np.float64))

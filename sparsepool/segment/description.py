"""All that prediction must know about a model, beside its weights. Checkpoints store it."""

from dataclasses import dataclass
from typing import Any

from sparsepool.data import Classes

from .scans import CHANNELS


@dataclass(frozen=True)
class Description:
    network: dict[str, Any] | None  # the U-Net's arguments, or None for a network of the user's
    classes: Classes
    inputs: tuple[str, ...]
    voxel_size: float  # in the run's unit, like the spacing
    unit: float | None  # in metres, if the training scans named it
    spacing: float  # of the training scans' points
    # Each field's mean and standard deviation. An intensity without them is judged by its surroundings.
    scales: dict[str, tuple[float, float]]
    minima: tuple[int, ...]  # see `Surroundings.heights`
    planes: tuple[int, ...]
    offsets: bool  # whether a point's place inside its voxel is a feature
    blank: tuple[str, ...] = ()  # inputs that were 0 throughout in training, and so may be absent

    @property
    def channels(self) -> int:
        geometry = 1 + len(self.minima) + len(self.planes) + 3 * self.offsets
        return geometry + sum(CHANNELS.get(name, 1) for name in self.inputs)

"""A point cloud in memory."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


class Units(NamedTuple):
    """Metres per unit of the coordinates."""

    horizontal: float
    vertical: float


@dataclass(eq=False)
class Cloud:
    """Points and what is known about each. What the source lacks is None."""

    points: np.ndarray  # float64 [N, 3], all finite
    colors: np.ndarray | None = None  # float32 [N, 3], 0 to 1
    labels: np.ndarray | None = None  # int64 [N], the data's own class ids
    intensity: np.ndarray | None = None  # float32 [N], in the source's own unit
    normals: np.ndarray | None = None  # float32 [N, 3]
    fields: dict[str, np.ndarray] = field(default_factory=dict)  # all other columns, by lower-case name
    finite: np.ndarray | None = None  # bool, a file's rows: which are in `points`. None if all are.
    units: Units | None = None  # as the header names them; `points` are not converted
    degrees: bool = False  # whether x and y are longitude and latitude
    withheld: np.ndarray | None = None  # bool [N], points flagged as deleted. None if there are none.
    noise: np.ndarray | None = None  # bool [N], LAS classes 7 and 18. None if there are none.
    predicted: bool = False  # whether `labels` are a model's, and so no truth

    def __len__(self) -> int:
        return len(self.points)

    def column(self, name: str) -> np.ndarray | None:
        """The intensity or a field of one number a point, as float32 `[N]`. None if it is absent or all 0."""
        name = name.lower()
        values = self.intensity if name == "intensity" else self.fields.get(name)
        if values is None or values.ndim != 1 or not is_measured(values):
            return None
        return values.astype(np.float32, copy=False)


def is_measured(values: np.ndarray) -> bool:
    """Formats have fixed fields, and writers leave at 0 or NaN those that they have no values for."""
    return bool((values > 0).any() or (values < 0).any())

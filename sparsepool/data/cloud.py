"""A point cloud in memory."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np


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

    def __len__(self) -> int:
        return len(self.points)

"""Sets of classes, and those of the benchmarks."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

LARGEST_ID = 65535


@dataclass(frozen=True)
class Classes:
    """The classes that a model tells apart. Its output `i` is the data's class `ids[i]`."""

    ids: tuple[int, ...]
    names: tuple[str, ...]
    merged: tuple[tuple[int, int], ...] = ()  # a further id, and the one of `ids` that it counts as

    def __post_init__(self) -> None:
        if (
            not self.ids
            or len(set(self.ids)) < len(self.ids)
            or not all(0 <= i <= LARGEST_ID for i in self.ids)
        ):
            raise ValueError(f"class ids must be different numbers from 0 to {LARGEST_ID}, got {self.ids}")
        if not all(0 <= further <= LARGEST_ID and main in self.ids for further, main in self.merged):
            raise ValueError(
                f"merged must pair an id from 0 to {LARGEST_ID} with one of {self.ids}, got {self.merged}"
            )
        if len(self.names) != len(self.ids):
            raise ValueError(
                f"names must have one entry for each of {len(self.ids)} ids, got {len(self.names)}"
            )

    def __len__(self) -> int:
        return len(self.ids)

    def index(self, labels: np.ndarray) -> np.ndarray:
        """Each label's place in `ids`, or -1 for a label that is none of the classes."""
        labels = np.asarray(labels)
        if labels.dtype.kind not in "iu":
            raise TypeError(f"labels must be integers, got {labels.dtype}")
        table = np.full(LARGEST_ID + 2, -1)
        table[list(self.ids)] = range(len(self))
        for further, main in self.merged:
            table[further] = table[main]
        return table[np.clip(labels.astype(np.int64, copy=False), -1, LARGEST_ID + 1)]


def _classes(names: dict[int, str], merged: dict[int, int]) -> Classes:
    return Classes(tuple(names), tuple(names.values()), tuple(merged.items()))


# fmt: off
SCANNET20 = _classes(
    {
        1: "wall", 2: "floor", 3: "cabinet", 4: "bed", 5: "chair", 6: "sofa", 7: "table", 8: "door",
        9: "window", 10: "bookshelf", 11: "picture", 12: "counter", 14: "desk", 16: "curtain",
        24: "refrigerator", 28: "shower curtain", 33: "toilet", 34: "sink", 36: "bathtub",
        39: "other furniture",
    },
    merged={},
)
SEMANTICKITTI = _classes(
    {
        10: "car", 11: "bicycle", 15: "motorcycle", 18: "truck", 20: "other-vehicle", 30: "person",
        31: "bicyclist", 32: "motorcyclist", 40: "road", 44: "parking", 48: "sidewalk", 49: "other-ground",
        50: "building", 51: "fence", 70: "vegetation", 71: "trunk", 72: "terrain", 80: "pole",
        81: "traffic-sign",
    },
    # Buses, rail vehicles, lane markings, and the moving form of each class.
    merged={13: 20, 16: 20, 60: 40, 252: 10, 253: 31, 254: 30, 255: 32, 256: 20, 257: 20, 258: 18, 259: 20},
)
# fmt: on

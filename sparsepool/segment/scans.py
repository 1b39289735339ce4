"""Scans as the network takes them: near the origin, in float32, with the inputs that their files have."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsepool.data import Cloud, read
from sparsepool.data.classes import LARGEST_ID

CHANNELS = {"colors": 3, "normals": 3, "intensity": 1, "returns": 2}
# Turned and stretched, a batch of such scans stays inside the library's largest grid.
_MOST_VOXELS_ACROSS = 400_000


class Scan(NamedTuple):
    points: np.ndarray  # float32 [N, 3]
    inputs: dict[str, np.ndarray]  # float32 [N, CHANNELS[name]]
    labels: np.ndarray | None  # int32 [N], the data's own class ids

    def map(self, change: Callable[[np.ndarray], np.ndarray]) -> "Scan":
        inputs = {name: change(values) for name, values in self.inputs.items()}
        return Scan(change(self.points), inputs, None if self.labels is None else change(self.labels))

    def take(self, rows: np.ndarray) -> "Scan":
        return self.map(lambda values: values.take(rows, axis=0))


class Batch(NamedTuple):
    """The points of several scans, one after another."""

    points: Tensor
    inputs: dict[str, Tensor]
    sample: Tensor  # int32 [N], the scan that each point is from

    @staticmethod
    def of(scans: Sequence[Scan], inputs: Iterable[str]) -> "Batch":
        sizes = [len(scan.points) for scan in scans]
        return Batch(
            torch.from_numpy(np.concatenate([scan.points for scan in scans])),
            {
                name: torch.from_numpy(np.concatenate([scan.inputs[name] for scan in scans]))
                for name in inputs
            },
            torch.from_numpy(np.repeat(np.arange(len(scans), dtype=np.int32), sizes)),
        )

    def to(self, device: torch.device) -> "Batch":
        def move(values: Tensor) -> Tensor:
            return values.to(device, non_blocking=device.type == "cuda")

        inputs = {name: move(values) for name, values in self.inputs.items()}
        return Batch(move(self.points), inputs, move(self.sample))

    def transformed(self, matrices: np.ndarray, shift: np.ndarray) -> "Batch":
        """Each scan's points times its matrix `[scans, 3, 3]`, plus `shift`. Normals follow."""

        def times(vectors: Tensor, matrices: np.ndarray) -> Tensor:
            own = vectors.new_tensor(matrices).index_select(0, self.sample)
            return (vectors[:, :, None] * own).sum(1)

        inputs = dict(self.inputs)
        if "normals" in inputs:
            inputs["normals"] = times(inputs["normals"], np.linalg.inv(matrices).transpose(0, 2, 1))
        return Batch(times(self.points, matrices) + self.points.new_tensor(shift), inputs, self.sample)


def prepare(cloud: Cloud) -> Scan:
    # Map coordinates run to millions of metres, where float32 steps by half a metre.
    some = cloud.points[:: len(cloud) // 1000 + 1]
    centre = np.append(
        np.median(some[:, :2], axis=0), np.percentile(some[:, 2], 2)
    )  # Mixed scans share a floor.
    with np.errstate(over="ignore"):  # check_extent refuses these
        points = np.subtract(cloud.points, centre, out=np.empty((len(cloud), 3), np.float32))
    inputs = {}
    if cloud.colors is not None:
        inputs["colors"] = cloud.colors
    if cloud.normals is not None:
        inputs["normals"] = _finite(cloud.normals)
    if cloud.intensity is not None:
        inputs["intensity"] = _finite(cloud.intensity)[:, None]
    number, returns = cloud.fields.get("return_number"), cloud.fields.get("number_of_returns")
    if number is not None and returns is not None:
        inputs["returns"] = np.stack([number <= 1, number >= returns], axis=1).astype(np.float32)
    labels = None if cloud.labels is None else cloud.labels.clip(-1, LARGEST_ID + 1).astype(np.int32)
    return Scan(points, inputs, labels)


def load_labelled(path: Path) -> Scan:
    scan = prepare(read(path))
    if scan.labels is None:
        raise ValueError(f"{path}: it has no labels, in a column named label or class or in a file beside it")
    return scan


def bounds(points: np.ndarray) -> np.ndarray:
    """The lowest and the highest value on each axis. NumPy is slow to reduce narrow rows all at once."""
    return np.array([(axis.min(), axis.max()) for axis in points.T], np.float64).T


def extent(scan: Scan) -> float:
    return float(np.ptp(bounds(scan.points), axis=0).max())


def check_extent(path: Path, span: float, voxel_size: float) -> None:
    if not span / voxel_size <= _MOST_VOXELS_ACROSS:
        raise ValueError(
            f"{path}: its points span {span:g}, which is over {_MOST_VOXELS_ACROSS:,} voxels of "
            f"{voxel_size:g}. Look for stray points or another unit, or cut it into tiles"
        )


def check_inputs(path: Path, present: Iterable[str], needed: Iterable[str]) -> None:
    if missing := [name for name in needed if name not in present]:
        raise ValueError(
            f"{path}: it has no {' or '.join(missing)}, which the model takes. "
            "Choose a model's inputs with train's --inputs"
        )


def _finite(values: np.ndarray) -> np.ndarray:
    return values if np.isfinite(values).all() else np.nan_to_num(values, posinf=0, neginf=0)

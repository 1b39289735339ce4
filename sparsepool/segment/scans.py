"""Scans as a model takes them: the points that take part, with the inputs that their files have."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sparsepool.data import Classes, Cloud, Units, find_scans, read
from sparsepool.data.classes import LARGEST_ID
from sparsepool.data.layouts import usual_classes, zero_is_unlabelled

from .options import Source

CHANNELS = {"colors": 3, "normals": 3, "intensity": 1, "returns": 2}  # Any other input is a field, with 1.
RETURN_FIELDS = ("return_number", "number_of_returns")


class Scan(NamedTuple):
    points: np.ndarray  # float64 [N, 3]
    inputs: dict[str, np.ndarray]  # [N, channels]
    labels: np.ndarray | None  # int32 [N], the data's own class ids, or -1 for a point without one
    name: str = "the cloud"
    units: Units | None = None
    stated: bool = False  # whether the user gave --unit, and so answers for the scale

    def map(self, change: Callable[[np.ndarray], np.ndarray]) -> "Scan":
        return self._replace(
            points=change(self.points),
            inputs={name: change(values) for name, values in self.inputs.items()},
            labels=None if self.labels is None else change(self.labels),
        )

    def take(self, rows: np.ndarray) -> "Scan":
        return self.map(lambda values: values.take(rows, axis=0))


class Reader(NamedTuple):
    """The way from a file to a scan."""

    classes: Classes | None = None  # None while they are still to be found from the data
    inputs: tuple[str, ...] = tuple(CHANNELS)  # A scan gets those of them that it has.
    units: Units | None = None  # of scans that name none
    trust_predictions: bool = False

    def cloud(self, source: Source) -> Cloud:
        if isinstance(source, Cloud):
            return _checked(source)
        fields = [*self.inputs, *(RETURN_FIELDS if "returns" in self.inputs else ())]
        return read(source, classes=self.classes, fields=fields)

    def left_out(self, cloud: Cloud) -> np.ndarray | None:
        """Which points take no part: the withheld, and noise that is none of the classes."""
        if cloud.noise is None or cloud.labels is None or self.classes is None:
            return cloud.withheld
        noise = cloud.noise & ~np.isin(cloud.labels, _named_ids(self.classes))
        return noise if cloud.withheld is None else noise | cloud.withheld

    def scan(self, cloud: Cloud, name: str, labels: np.ndarray | None = None) -> Scan:
        if cloud.degrees:
            raise ValueError(f"{name}: its x and y are in degrees. Project it to metres or feet first")
        inputs = {each: values for each in self.inputs if (values := _input(cloud, each)) is not None}
        points = cloud.points.astype(np.float64, copy=False)
        scan = Scan(points, inputs, labels, name, cloud.units or self.units, self.units is not None)
        left_out = self.left_out(cloud)
        return scan if left_out is None else scan.take(np.flatnonzero(~left_out))

    def labelled(self, source: Source, cloud: Cloud | None = None) -> Scan:
        """`cloud` is the source's, if it has been read already."""
        cloud, name = self.cloud(source) if cloud is None else cloud, name_of(source)
        if cloud.labels is None:
            raise ValueError(
                f"{name}: it has no labels, in a column named label or class or in a file beside it"
            )
        if cloud.predicted and not self.trust_predictions:
            raise ValueError(
                f"{name}: its labels are predictions. If you have corrected them, add --trust-predictions"
            )
        labels = cloud.labels.astype(np.int64, copy=False).clip(-1, LARGEST_ID + 1).astype(np.int32)
        zero_is_named = self.classes is not None and 0 in _named_ids(self.classes)
        if isinstance(source, Path) and not zero_is_named and _has_no_class_zero(source):
            labels[labels == 0] = -1
        return self.scan(cloud, name, labels)


def find_sources(given: Sequence[Source], predictions: bool = False) -> list[Source]:
    if not given:
        raise ValueError("no scans were given. See --help")
    paths = [each for each in given if isinstance(each, Path)]
    clouds = [each for each in given if isinstance(each, Cloud)]
    return [*(find_scans(*paths, predictions=predictions) if paths else ()), *clouds]


def name_of(source: Source) -> str:
    return f"the cloud of {len(source):,} points" if isinstance(source, Cloud) else str(source)


def _named_ids(classes: Classes) -> list[int]:
    return [*classes.ids, *(further for further, _ in classes.merged)]


def _has_no_class_zero(path: Path) -> bool:
    usual = usual_classes(path)
    return zero_is_unlabelled(path) if usual is None else 0 not in usual.ids


def _input(cloud: Cloud, name: str) -> np.ndarray | None:
    """None if the cloud lacks it, or has 0 throughout."""
    if name == "returns":
        number, returns = (cloud.fields.get(field) for field in RETURN_FIELDS)
        if number is None or returns is None or not (number.any() and returns.any()):
            return None
        return np.stack([number <= 1, number >= returns], axis=1)  # first and last
    if name in ("colors", "normals"):
        values = getattr(cloud, name)
        return values.astype(np.float32, copy=False) if values is not None and values.any() else None
    column = cloud.column(name)
    return None if column is None else column[:, None]


def _checked(cloud: Cloud) -> Cloud:
    """A cloud that the user built may break what `read` promises."""
    widths = {"points": (3,), "colors": (3,), "normals": (3,), "intensity": (), "labels": ()}
    for part, width in widths.items():
        values = getattr(cloud, part)
        if values is not None and not (
            isinstance(values, np.ndarray) and values.shape == (len(cloud), *width)
        ):
            raise ValueError(f"the cloud's {part} must be a NumPy array of the shape {[len(cloud), *width]}")
    if not np.isfinite(cloud.points).all():
        raise ValueError("the cloud has points that are not finite. Keep only the finite rows")
    if cloud.colors is not None and not ((cloud.colors >= 0) & (cloud.colors <= 1)).all():
        raise ValueError("the cloud's colors must be from 0 to 1. Divide bytes by 255")
    if cloud.labels is not None and cloud.labels.dtype.kind not in "iu":
        raise ValueError(f"the cloud's labels must be integers, got {cloud.labels.dtype}")
    return cloud

"""Writing labelled scans."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from . import layouts
from .classes import LARGEST_ID
from .cloud import Cloud
from .formats import las, ply
from .formats.columns import RGB, XYZ, Columns

LABEL_SUFFIXES = (".ply", *las.SUFFIXES, ".label", ".txt", ".npy")


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Give a temporary path that takes the place of `path` once it is whole and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial.{path.name}")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_writable(path: Path, source: Path, ids: Sequence[int]) -> None:
    """Refuse at once what `write_labels` could not do."""
    suffix = path.suffix.lower()
    if suffix not in LABEL_SUFFIXES:
        raise ValueError(f"{path}: the output must end in one of {', '.join(LABEL_SUFFIXES)}")
    if suffix == ".txt" and layouts.ends_with(source, layouts.VERTICES):
        raise ValueError(
            f"{source}: VoteNet's scans are cut to random points, so they give no benchmark file"
        )
    if suffix in las.SUFFIXES:
        largest = las.largest_class(source) if layouts.ends_with(source, *las.SUFFIXES) else 255
        if max(ids) > largest:
            raise ValueError(
                f"{path}: its point format holds classes up to {largest}, not {max(ids)}. Write .ply"
            )


def write_labels(path: Path, source: Path, cloud: Cloud, labels: np.ndarray, colors: np.ndarray) -> None:
    """Write a class id for each row of `source`, whose points are `cloud`. `colors` has a row for each id."""
    suffix = path.suffix.lower()
    points = cloud.points
    if cloud.finite is not None:
        if suffix in las.SUFFIXES:
            raise ValueError(f"{source} has points that are not finite, which LAS cannot hold. Write .ply")
        points, labels = _spread(points, cloud.finite, np.nan), _spread(labels, cloud.finite, 0)

    with atomically(path) as partial:
        if suffix == ".ply":
            ply.write(
                partial, _vertices(points, _to_bytes(colors)[labels]) | {"label": labels.astype(np.uint16)}
            )
        elif suffix == ".label":
            labels.astype("<u4").tofile(partial)
        elif suffix == ".txt":
            np.savetxt(partial, labels, "%d")
        elif suffix == ".npy":
            with partial.open("wb") as file:
                np.save(file, labels)
        elif layouts.ends_with(source, *las.SUFFIXES):
            las.relabel(source, partial, labels)
        else:
            las.write(partial, cloud, labels)


def write_scannet(folder: str | os.PathLike[str], name: str, cloud: Cloud) -> None:
    """Write a cloud with colours as the scan `name` of a ScanNet download in `folder`. It gets no faces."""
    if cloud.colors is None:
        raise ValueError("cloud must have colors, as ScanNet's scans do")
    if cloud.labels is not None and ((cloud.labels < 0) | (cloud.labels > LARGEST_ID)).any():
        raise ValueError(
            f"cloud's labels must be from 0 to {LARGEST_ID}, got {cloud.labels.min()} to {cloud.labels.max()}"
        )
    if not ((cloud.colors >= 0) & (cloud.colors <= 1)).all():
        raise ValueError(
            f"cloud's colors must be from 0 to 1, got {cloud.colors.min()} to {cloud.colors.max()}"
        )
    scan = Path(folder, "scans", name)
    scan.mkdir(parents=True, exist_ok=True)
    columns = _vertices(cloud.points.astype(np.float32), _to_bytes(cloud.colors))
    columns["alpha"] = np.full(len(cloud), 255, np.uint8)
    ply.write(scan / (name + layouts.MESH), columns)
    if cloud.labels is not None:
        ply.write(scan / (name + layouts.LABELLED_MESH), columns | {"label": cloud.labels.astype(np.uint16)})


def _vertices(points: np.ndarray, colors: np.ndarray) -> Columns:
    return dict(zip(XYZ + RGB, [*points.T, *colors.T], strict=True))


def _to_bytes(colors: np.ndarray) -> np.ndarray:
    return np.round(colors * 255).astype(np.uint8)


def _spread(values: np.ndarray, finite: np.ndarray, fill: float) -> np.ndarray:
    rows = np.full((len(finite), *values.shape[1:]), fill, values.dtype)
    rows[finite] = values
    return rows

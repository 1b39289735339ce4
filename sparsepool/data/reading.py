"""From a path to a cloud."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from . import layouts
from .classes import SCANNET20
from .cloud import Cloud
from .formats import arrays, las, pcd, ply, text
from .formats.columns import NORMAL, RGB, XYZ, Columns, to_cloud, to_labels
from .layouts import child, ends_with, label_file, scan_name

_READERS: dict[str, Callable[[Path], Columns]] = {
    ".ply": ply.read,
    ".pcd": pcd.read,
    ".npy": arrays.read_npy,
    **dict.fromkeys(las.SUFFIXES, las.read),
    **dict.fromkeys(layouts.TEXT_SUFFIXES, text.read),
}


def read(path: str | os.PathLike[str]) -> Cloud:
    """Read a point-cloud file, or the folder of one scan, with the labels that lie beside it.

    A file that holds no point cloud, is truncated or is ambiguous raises a `ValueError` that names it.
    """
    path = Path(path)
    if path.is_dir() and not child(path, layouts.COORDINATES):
        scans = layouts.find_scans(path)
        if len(scans) > 1:
            raise ValueError(f"{path}: expected one scan, found {len(scans)}. List them with find_scans")
        return read(scans[0])
    try:
        with np.errstate(all="ignore"):  # files hold NaN and infinity, and the readers check for them
            return to_cloud(_read_columns(path))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read_columns(path: Path) -> Columns:
    if not path.exists():
        raise ValueError("no such file or folder")
    if path.is_dir():
        return _read_pointcept(path)
    if not path.stat().st_size:
        raise ValueError("it is empty")
    if ends_with(path, layouts.MESH, layouts.LABELLED_MESH):
        return _read_scannet(path)
    if ends_with(path, layouts.VERTICES):
        return _read_votenet(path)
    if ends_with(path, ".bin"):
        return _read_sweep(path)
    if path.suffix.lower() not in _READERS:
        raise ValueError(f"expected one of {', '.join(layouts.SUFFIXES)}, got {path.suffix!r}")
    return _READERS[path.suffix.lower()](path)


def _read_scannet(path: Path) -> Columns:
    mesh = child(path.parent, scan_name(path) + layouts.MESH)
    if mesh is None:
        # The labelled mesh's colours show the classes, and would give the answer away.
        return {name: column for name, column in ply.read(path).items() if name not in RGB}
    columns = ply.read(mesh)
    if labelled := label_file(path):
        try:
            labels = ply.read(labelled)["label"]
        except KeyError:
            raise ValueError(f"{labelled.name} has no label property") from None
        except ValueError as error:
            raise ValueError(f"{labelled.name}: {error}") from None
        _attach(columns, ("label",), labels, labelled)
    return columns


def _read_votenet(path: Path) -> Columns:
    columns: Columns = {}
    _attach(columns, XYZ + RGB, arrays.load(path), path)
    if labels := label_file(path):
        _attach(columns, ("label",), arrays.load(labels), labels)
    return columns


def _read_pointcept(folder: Path) -> Columns:
    columns: Columns = {}
    for name, names in {layouts.COORDINATES: XYZ, layouts.COLORS: RGB, layouts.NORMALS: NORMAL}.items():
        if path := child(folder, name):
            _attach(columns, names, arrays.load(path), path)
    if labels := label_file(folder):
        _attach(columns, ("label",), arrays.load(labels), labels)
        # As NYU40 ids, like the other two layouts, so that one model serves all three.
        places = to_labels(columns["label"])
        columns["label"] = np.array([*SCANNET20.ids, 0])[places.clip(-1, len(SCANNET20))]
    return columns


def _read_sweep(path: Path) -> Columns:
    columns = arrays.read_sweep(path)
    if labels := label_file(path):
        _attach(columns, ("label",), arrays.read_sweep_labels(labels), labels)
    return columns


def _attach(columns: Columns, names: tuple[str, ...], array: np.ndarray, source: Path) -> None:
    """Add the columns of a file that has a row for each point."""
    table = array[:, None] if array.ndim == 1 else array
    if table.ndim != 2 or table.shape[1] != len(names) or table.dtype.kind not in "iuf":
        raise ValueError(f"{source.name} must hold {', '.join(names)}, but is {array.dtype} {array.shape}")
    for column in columns.values():
        if len(column) != len(table):
            raise ValueError(f"{source.name} has {len(table):,} rows for {len(column):,} points")
    columns.update(zip(names, table.T, strict=True))

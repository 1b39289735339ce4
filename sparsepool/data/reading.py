"""From a path to a cloud."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from . import layouts, nuscenes, scannet200
from .classes import SCANNET20, SCANNET200, Classes
from .cloud import Cloud
from .finding import find_scans
from .folders import child, ends_with
from .formats import arrays, e57, las, pcd, ply, sweeps, text
from .formats.columns import Columns, Table, to_cloud, to_labels
from .formats.headerless import COLOR_LAST
from .formats.names import NORMAL, RGB, XYZ, is_known, is_label, standard_names
from .layouts import label_file, scan_name
from .predictions import CLASSES, predicted_fields

_READERS: dict[str, Callable[[Path], Table]] = {
    ".ply": ply.read,
    ".pcd": pcd.read,
    ".npy": arrays.read_npy,
    ".e57": e57.read,
}
_PACKAGES = {  # of the extra `segment`, by module
    **dict.fromkeys(("laspy", "lazrs", "pyproj"), '"laspy[lazrs]" pyproj'),
    "lzf": "python-neo-lzf",
    "pye57": "pye57",
}


def read(
    path: str | os.PathLike[str], *, classes: Classes | None = None, fields: Collection[str] | None = None
) -> Cloud:
    """Read a point-cloud file, or the folder of one scan, with the labels that lie beside it.

    A file that holds no point cloud, is truncated or is ambiguous raises a `ValueError` that names it.

    Args:
        classes: `SCANNET200` takes that benchmark's labels from a ScanNet scan, in place of NYU40 ids.
        fields: the only names to keep in `Cloud.fields`, to save memory.
    """
    path = Path(path)
    if path.is_dir() and not child(path, layouts.COORDINATES):
        scans = find_scans(path)
        if len(scans) > 1:
            raise ValueError(f"{path}: expected one scan, found {len(scans)}. List them with find_scans")
        return read(scans[0], classes=classes, fields=fields)
    kept = None if fields is None else {name.lower() for name in fields}
    with named_in_errors(path):
        cloud = to_cloud(read_table(path, classes, kept))
        cloud.predicted = CLASSES in predicted_fields(label_file(path) or path)
    if ends_with(path, *las.SUFFIXES) and cloud.labels is not None:
        noise = np.logical_or.reduce([cloud.labels == number for number in las.NOISE])
        cloud.noise = noise if noise.any() else None
    if kept is not None:
        cloud.fields = {name: values for name, values in cloud.fields.items() if name in kept}
    return cloud


@contextmanager
def named_in_errors(path: Path) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):  # files hold NaN and infinity, and the readers check for them
            yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except ModuleNotFoundError as error:
        if error.name not in _PACKAGES:
            raise
        message = f"{path}: this needs {error.name}. Install it with: pip install {_PACKAGES[error.name]}"
        raise ModuleNotFoundError(message, name=error.name) from None


def read_table(path: Path, classes: Classes | None = None, fields: Collection[str] | None = None) -> Table:
    """A scan's columns, with every row of its file. Those that are not among `fields` may be left out."""
    wants_200 = classes is not None and set(classes.ids).issuperset(SCANNET200.ids)
    if not path.exists():
        raise ValueError("no such file or folder")
    if path.is_dir():
        return _read_pointcept(path, wants_200)
    if not path.stat().st_size:
        raise ValueError("it is empty")
    if ends_with(path, layouts.MESH, layouts.LABELLED_MESH):
        return _read_scannet(path, wants_200)
    if wants_200 and label_file(path) and layouts.usual_classes(path) == SCANNET20:
        raise ValueError(
            "this form of ScanNet has NYU40 ids only. ScanNet200 needs the download or Pointcept's"
        )
    if ends_with(path, layouts.VERTICES):
        return _read_votenet(path)
    if ends_with(path, ".bin"):
        return _read_sweep(path)
    if ends_with(path, *layouts.TEXT_SUFFIXES):
        return _read_text(path)
    if ends_with(path, *las.SUFFIXES):
        return las.read(
            path, lambda name: fields is None or name in fields or name == "withheld" or is_known(name)
        )
    if path.suffix.lower() not in _READERS:
        raise ValueError(f"expected one of {', '.join(layouts.SUFFIXES)}, got {path.suffix!r}")
    return _READERS[path.suffix.lower()](path)


def field_names(path: Path) -> list[str]:
    """A scan's columns in lower case, from its header alone where that can be done."""
    if path.is_file() and ends_with(path, *las.SUFFIXES):
        return las.field_names(path)
    if path.is_file() and ends_with(path, ".ply"):
        return [name.lower() for name in ply.load_header(path).vertices.properties]
    return standard_names(read_table(path).columns)


def _read_scannet(path: Path, wants_200: bool) -> Table:
    if mesh := child(path.parent, scan_name(path) + layouts.MESH):
        columns = ply.read(mesh).columns
    else:  # The labelled mesh's colours show the classes, and would give the answer away.
        columns = {name: column for name, column in ply.read(path).columns.items() if name not in RGB}
    if wants_200:
        if found := scannet200.read_labels(path):
            _attach_labels(columns, *found)
    elif mesh and (labelled := label_file(path)):
        with named_in_errors(Path(labelled.name)):
            labels = ply.read(labelled, normals=False).columns.get("label")
        if labels is None:
            raise ValueError(f"{labelled.name} has no label property")
        _attach_labels(columns, labels, labelled)
    return Table(columns)


def _read_votenet(path: Path) -> Table:
    columns: Columns = {}
    _attach(columns, XYZ + RGB, arrays.load(path), path)
    if labels := label_file(path):
        _attach_labels(columns, arrays.load(labels), labels)
    return Table(columns)


def _read_pointcept(folder: Path, wants_200: bool) -> Table:
    columns: Columns = {}
    parts = {
        layouts.COORDINATES: XYZ,
        layouts.COLORS: RGB,
        layouts.NORMALS: NORMAL,
        layouts.STRENGTH: ("intensity",),
    }
    for name, names in parts.items():
        if path := child(folder, name):
            _attach(columns, names, arrays.load(path), path)
    path = (wants_200 and child(folder, layouts.SEGMENT200)) or label_file(folder)
    if path is None:
        return Table(columns)
    benchmark = {layouts.SEGMENT20: SCANNET20, layouts.SEGMENT200: SCANNET200}.get(path.name.lower())
    if wants_200 and benchmark is SCANNET20:
        raise ValueError(f"it has {path.name}, but ScanNet200 needs {layouts.SEGMENT200}")
    labels = arrays.load(path)
    # ScanNet++ has three labels a point, of which Pointcept takes the first.
    _attach_labels(columns, labels[:, 0] if labels.shape[1:] == (3,) and not benchmark else labels, path)
    if benchmark:
        # As the download's ids, so that one model serves every layout.
        places = to_labels(columns["label"])
        if (places >= len(benchmark)).any():
            raise ValueError(
                f"{path.name} must hold 0 to {len(benchmark) - 1}, or -1 for no class, "
                f"but has {places.max()}. Other classes belong in {layouts.SEGMENT}"
            )
        columns["label"] = np.array([*benchmark.ids, 0])[places.clip(-1)]
    return Table(columns)


def _read_sweep(path: Path) -> Table:
    table = sweeps.read(path, 5 if ends_with(path, nuscenes.SUFFIX) else 6 if layouts.has_mask(path) else 4)
    if source := label_file(path):
        if not source.exists():
            raise ValueError(f"nuScenes' tables put its labels in {source}, which is missing")
        if ends_with(source, ".label"):
            labels = arrays.load_raw(source, "<u4") & 0xFFFF  # the high half numbers the instance
        elif layouts.has_mask(path):  # NumPy's default integer, which had 32 bits on Windows
            labels = arrays.load_raw(
                source, "<i4" if source.stat().st_size == 4 * len(table.columns["x"]) else "<i8"
            )
        else:
            labels = arrays.load_raw(source, "u1")
        _attach_labels(table.columns, labels, source)
    return table


def _read_text(path: Path) -> Table:
    source = label_file(path)
    table = text.read(path, seven=COLOR_LAST if source or ends_with(path, ".pts") else None)
    if source:
        with named_in_errors(Path(source.name)):
            labels = text.read_numbers(source)
        _attach_labels(table.columns, labels, source)
    return table


def _attach_labels(columns: Columns, labels: np.ndarray, source: Path) -> None:
    """Labels from a file of their own win over the scan's."""
    for name in list(filter(is_label, columns)):
        columns[f"source_{name}"] = columns.pop(name)
    _attach(columns, ("label",), labels, source)


def _attach(columns: Columns, names: tuple[str, ...], array: np.ndarray, source: Path) -> None:
    """Add the columns of a file that has a row for each point."""
    table = array[:, None] if array.ndim == 1 else array
    if table.ndim != 2 or table.shape[1] != len(names) or table.dtype.kind not in "iuf":
        raise ValueError(f"{source.name} must hold {', '.join(names)}, but is {array.dtype} {array.shape}")
    for column in columns.values():
        if len(column) != len(table):
            raise ValueError(f"{source.name} has {len(table):,} rows for {len(column):,} points")
    columns.update(zip(names, table.T, strict=True))

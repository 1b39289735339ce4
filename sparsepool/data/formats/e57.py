"""E57, through pye57's bindings of libE57Format. A file's scans are put together, each in its pose."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from ..cloud import Units
from .columns import Columns, Table
from .names import NORMAL, RGB, XYZ
from .records import require

_CARTESIAN = ("cartesianX", "cartesianY", "cartesianZ")
_SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
_COLORS = ("colorRed", "colorGreen", "colorBlue")
_NORMALS = ("nor:normalX", "nor:normalY", "nor:normalZ")


def read(path: Path) -> Table:
    from pye57 import libe57

    try:
        file = libe57.ImageFile(str(path), "r")
        try:
            nodes = file.root()["data3D"]
            scans = [_read_scan(file, nodes[index], path.stat().st_size) for index in range(len(nodes))]
        finally:
            file.close()
    except libe57.E57Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"it is truncated, damaged or no E57 file ({cause})") from None
    if not (scans := list(filter(None, scans))):
        raise ValueError("it holds no points")
    shared = [name for name in scans[0] if all(name in scan for scan in scans)]
    return Table(
        {name: np.concatenate([scan.pop(name) for scan in scans]) for name in shared}, Units(1.0, 1.0)
    )


def _read_scan(file: Any, scan: Any, file_size: int) -> Columns:
    columns = _read_fields(file, scan["points"], file_size)
    if not columns:
        return {}
    if columns.keys() >= set(_CARTESIAN):
        points = np.stack([columns.pop(name) for name in _CARTESIAN])
        invalid = columns.pop("cartesianInvalidState", 0)
    elif columns.keys() >= set(_SPHERICAL):
        distance, azimuth, elevation = (columns.pop(name) for name in _SPHERICAL)
        flat = distance * np.cos(elevation)
        points = np.stack([flat * np.cos(azimuth), flat * np.sin(azimuth), distance * np.sin(elevation)])
        invalid = columns.pop("sphericalInvalidState", 0)
    else:
        raise ValueError(f"a scan has no coordinates; its fields are {', '.join(columns)}")
    rotation, translation = _pose(scan)
    result = dict(zip(XYZ, np.where(invalid, np.nan, rotation @ points + translation[:, None]), strict=True))
    if columns.keys() >= set(_NORMALS):
        result.update(zip(NORMAL, rotation @ np.stack([columns.pop(name) for name in _NORMALS]), strict=True))
    if columns.keys() >= set(_COLORS):
        for ours, name in zip(RGB, _COLORS, strict=True):
            top = _number(scan, f"colorLimits/{name}Maximum") or _largest_integer(scan["points"], name)
            result[ours] = columns.pop(name) / (top or 1)
    return result | {name.rpartition(":")[2]: values for name, values in columns.items()}


def _read_fields(file: Any, points: Any, file_size: int) -> Columns:
    """pye57's own `read_scan` knows a few fields only, cannot take 16-bit colours, and drops invalid rows."""
    from pye57 import libe57

    if not (count := points.childCount()):
        return {}
    require(count, 8 * file_size, "points")
    prototype = libe57.StructureNode(points.prototype())
    numeric = (libe57.NodeType.E57_INTEGER, libe57.NodeType.E57_SCALED_INTEGER, libe57.NodeType.E57_FLOAT)
    nodes = [prototype.get(index) for index in range(prototype.childCount())]
    columns = {node.elementName(): np.empty(count) for node in nodes if node.type() in numeric}
    buffers = libe57.VectorSourceDestBuffer()
    for name, values in columns.items():
        buffers.append(libe57.SourceDestBuffer(file, name, values, count, True, True))
    reader = points.reader(buffers)
    try:
        require(count, reader.read(), "points")
    finally:
        reader.close()
    return columns


def _pose(scan: Any) -> tuple[np.ndarray, np.ndarray]:
    """The rotation matrix and the translation."""
    quaternion = np.array([_number(scan, f"pose/rotation/{part}") for part in "wxyz"])
    w, *axis = quaternion / (np.linalg.norm(quaternion) or 1)
    cross = np.cross(np.eye(3), axis)
    translation = np.array([_number(scan, f"pose/translation/{part}") for part in XYZ])
    return np.eye(3) + 2 * w * cross + 2 * cross @ cross, translation


def _largest_integer(points: Any, field: str) -> int:
    """The most that a field's type allows, or 0 if it is no integer of up to 16 bits."""
    from pye57 import libe57

    node = libe57.StructureNode(points.prototype()).get(field)
    top = libe57.IntegerNode(node).maximum() if node.type() == libe57.NodeType.E57_INTEGER else 0
    return top if top <= 65535 else 0


def _number(scan: Any, path: str) -> float:
    """0 if it is absent."""
    if not scan.isDefined(path):
        return 0
    node = scan[path]
    return float(node.scaledValue() if hasattr(node, "scaledValue") else node.value())

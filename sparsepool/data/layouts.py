"""The files that belong to a scan, and what its data set's layout implies."""

from __future__ import annotations

import os
import re
from pathlib import Path

from . import nuscenes
from .classes import NUSCENES, S3DIS, SCANNET20, SCANNET200, SEMANTIC3D, Classes
from .folders import above, child, ends_with
from .formats import las, text

TEXT_SUFFIXES = (".txt", ".xyz", ".pts", ".csv")
SUFFIXES = (".ply", *las.SUFFIXES, ".e57", ".pcd", ".bin", ".npy", *TEXT_SUFFIXES)
COPC = ".copc.laz"
# ScanNet as downloaded
MESH, LABELLED_MESH = "_vh_clean_2.ply", "_vh_clean_2.labels.ply"
SEGMENTS, OBJECTS = "_vh_clean_2.0.010000.segs.json", ".aggregation.json"
CATEGORIES = "scannetv2-labels.combined.tsv"
# VoteNet's form
VERTICES, VERTEX_LABELS = "_vert.npy", "_sem_label.npy"
# Pointcept's form
COORDINATES, COLORS, NORMALS, STRENGTH = "coord.npy", "color.npy", "normal.npy", "strength.npy"
SEGMENT20, SEGMENT, SEGMENT200 = "segment20.npy", "segment.npy", "segment200.npy"

_SCANNET_NAME = re.compile(r"scene\d{4}_\d\d", re.IGNORECASE)
# The kinds of room too, because people call their own folders Area_1.
_S3DIS_ROOMS = "auditorium|conferenceRoom|copyRoom|hallway|lobby|lounge|office|openspace|pantry|storage|WC"
_S3DIS_NAME = re.compile(rf"Area_[1-6]_({_S3DIS_ROOMS})_\d+", re.IGNORECASE)


def scan_name(path: Path) -> str:
    endings = "|".join(map(re.escape, (LABELLED_MESH, MESH, VERTICES, nuscenes.SUFFIX, COPC, *SUFFIXES)))
    return re.sub(f"({endings})$", "", Path(os.path.abspath(path)).name, flags=re.IGNORECASE)


def label_file(scan: Path) -> Path | None:
    """The file beside a scan that holds its labels, if there is one."""
    found = (
        child(child(folder, inner) if inner else folder, name) for folder, inner, name in _label_places(scan)
    )
    return next(filter(None, found), None) or nuscenes.label_file(scan)


def owner_of(path: Path) -> Path | None:
    """The scan that would take a file at this path for its labels."""
    name = re.sub(f"({re.escape(LABELLED_MESH)}|{re.escape(VERTEX_LABELS)}|[.]label)$", "", path.name.lower())
    folders = [path.parent]
    if above(path).name.lower() == "labels" and above(path, 2).is_dir():
        folders += [folder for folder in above(path, 2).iterdir() if os.access(folder, os.R_OK | os.X_OK)]
    scans = [
        child(folder, name + end) for folder in folders for end in (MESH, VERTICES, ".bin", nuscenes.SUFFIX)
    ]
    wanted = os.path.abspath(path).lower()
    for scan in filter(None, [*scans, child(path.parent, COORDINATES) and path.parent]):
        if any(os.path.abspath(Path(*place)).lower() == wanted for place in _label_places(scan)):
            return scan
    return None


def files_of(scan: Path) -> list[Path]:
    """The files that `read` takes a scan's points and labels from."""
    parts: list[Path | None] = [scan]
    if scan.is_dir():
        parts = [child(scan, name) for name in (COORDINATES, COLORS, NORMALS, STRENGTH, SEGMENT200)]
    elif ends_with(scan, MESH, LABELLED_MESH):
        parts += [child(scan.parent, scan_name(scan) + ending) for ending in (MESH, SEGMENTS, OBJECTS)]
    return list(dict.fromkeys(filter(None, [*parts, label_file(scan)])))


def is_scannet(scan: Path) -> bool:
    """Whether a scan is ScanNet's, as downloaded or from Pointcept or VoteNet."""
    if scan.is_dir():
        return bool(
            child(scan, SEGMENT20) or child(scan, SEGMENT200) or _SCANNET_NAME.fullmatch(scan_name(scan))
        )
    return ends_with(scan, MESH, LABELLED_MESH, VERTICES)


def has_mask(scan: Path) -> bool:
    """Whether a scan has its labels in mmdetection3d's way."""
    labels = label_file(scan)
    return labels is not None and labels.parent.name.lower() == "semantic_mask"


def usual_classes(scan: Path) -> Classes | None:
    """The classes of the benchmark that a scan's layout and name show it to be from."""
    labels, name = label_file(scan), scan_name(scan)
    if scan.is_dir():
        if labels is None or labels.name.lower() != SEGMENT:
            is_200 = labels is not None and labels.name.lower() == SEGMENT200
            return SCANNET200 if is_200 else SCANNET20 if is_scannet(scan) else None
        return S3DIS if _S3DIS_NAME.fullmatch(f"{above(scan).name}_{name}") else None
    if has_mask(scan):
        return SCANNET20 if _SCANNET_NAME.fullmatch(name) else S3DIS if _S3DIS_NAME.fullmatch(name) else None
    if labels and ends_with(labels, ".labels") and name.lower().endswith("_intensity_rgb"):
        return SEMANTIC3D
    if labels and labels == nuscenes.label_file(scan):
        return NUSCENES
    return SCANNET20 if is_scannet(scan) else None


def zero_is_unlabelled(scan: Path) -> bool:
    """Whether the format keeps the id 0 for points without a class."""
    if ends_with(scan, *TEXT_SUFFIXES):
        return label_file(scan) is not None
    return ends_with(scan, ".bin", *las.SUFFIXES) and not has_mask(scan)


def is_split(path: Path) -> bool:
    if not (path.is_file() and ends_with(path, ".txt")):
        return False
    lines = [line.strip().lower() for line in text.head(path)[:100] if line.strip()]
    return bool(lines) and all(
        re.fullmatch(r"[\w./\\:-]+", line) or line.endswith(SUFFIXES) for line in lines
    )


def _label_places(scan: Path) -> list[tuple[Path, str, str]]:
    """Where a scan's labels may be, the preferred place first: a folder, one in it or "", and a name."""
    if scan.is_dir():
        return [(scan, "", name) for name in (SEGMENT20, SEGMENT, SEGMENT200)]
    name = scan_name(scan)
    if ends_with(scan, MESH, LABELLED_MESH):
        return [(scan.parent, "", name + LABELLED_MESH)]
    if ends_with(scan, VERTICES):
        return [(scan.parent, "", name + VERTEX_LABELS)]
    if ends_with(scan, *TEXT_SUFFIXES):
        return [(scan.parent, "", name + ".labels")]
    if not ends_with(scan, ".bin"):
        return []
    places = [(above(scan, 2), "labels", name + ".label"), (scan.parent, "", name + ".label")]
    if above(scan).name.lower() == "points":
        places.append((above(scan, 2), "semantic_mask", scan.name))
    return places

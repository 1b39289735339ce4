"""Listing the scans in folders and split files."""

from __future__ import annotations

import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePath, PureWindowsPath

from . import layouts, nuscenes
from .folders import child, ends_with
from .formats import arrays, sweeps, text
from .formats.decoding import decode, lines_of
from .layouts import SUFFIXES, is_split, scan_name
from .predictions import is_prediction

_LABEL_FOLDERS = ("lidarseg", "semantic_mask", "instance_mask")


def find_scans(*paths: str | os.PathLike[str], predictions: bool = False) -> list[Path]:
    """The scans in these files and folders, each as a path that `read` takes.

    A split file, with one name a line, picks scans from the other paths, or else from its own folder.
    Files that a model labelled are left out of a folder that has other scans, unless `predictions` is set.
    """
    given = [Path(path) for path in paths]
    for path in given:
        if not path.exists():
            raise ValueError(f"{path}: no such file or folder")
    splits = [path for path in given if is_split(path)]
    sources = [path for path in given if path not in splits] or [split.parent for split in splits]

    scans: dict[Path, Path] = {}
    for source in sources:
        found = list(_walk(source, set())) if source.is_dir() else [source]
        if source.is_dir() and not predictions:
            found = _without_predictions(source, found)
        if not found and source in given:
            raise ValueError(f"{source}: found no scans there; looked for {', '.join(SUFFIXES)}")
        scans |= {scan.resolve(): scan for scan in found}
    if not splits:
        return list(scans.values())

    by_name = defaultdict(list)
    for scan in scans.values():
        for name in filter(None, (scan_name(scan), nuscenes.scene_name(scan))):
            by_name[name.lower()].append(scan)
    wanted: set[Path] = set()
    for split in splits:
        lines = map(str.strip, lines_of(decode(split.read_bytes())))
        picks = {line: _pick(line, by_name) for line in lines if line}
        if missing := [line for line, picked in picks.items() if not picked]:
            raise ValueError(
                f"{split}: {len(missing)} of the scans that this split file names, the first {missing[0]}, "
                f"are not in {', '.join(map(str, sources))}"
            )
        wanted.update(*picks.values())
    return [scan for scan in scans.values() if scan in wanted]


def _pick(line: str, by_name: dict[str, list[Path]]) -> list[Path]:
    """The scans that a split file's line names. Any folders on it must be the scan's last ones."""
    entry = PureWindowsPath(line)  # which takes either slash
    name = scan_name(Path(entry.name)).lower()

    def folders(path: PurePath) -> str:
        optional = (path.anchor.lower(), "..", name, "velodyne")
        return "".join(f"/{part}" for part in map(str.lower, path.parent.parts) if part not in optional)

    ending = folders(entry)
    return [scan for scan in by_name.get(name, []) if folders(scan.absolute()).endswith(ending)]


def _without_predictions(folder: Path, found: list[Path]) -> list[Path]:
    predicted = set(filter(is_prediction, found))
    if not 0 < len(predicted) < len(found):
        return found
    warnings.warn(
        f"{folder}: left out the files that hold predictions, {len(predicted):,} in all, "
        f"such as {min(predicted)}",
        stacklevel=3,
    )
    return [scan for scan in found if scan not in predicted]


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() in seen:  # links may form a loop
        return
    seen.add(folder.resolve())
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    if child(folder, layouts.COORDINATES):
        yield folder
    # Data sets keep other arrays and tables beside their scans: poses, boxes, raw meshes.
    elif scans := [entry for entry in entries if ends_with(entry, layouts.MESH, layouts.VERTICES)]:
        yield from scans
    elif (inner := _scans_folder(folder)) and inner.is_dir():
        yield from _walk(inner, seen)
    else:
        for entry in entries:
            if entry.is_dir():
                yield from _walk(entry, seen)
            elif _is_scan(entry):
                yield entry


def _scans_folder(folder: Path) -> Path | None:
    """Where KITTI, nuScenes or mmdetection3d keeps the scans, if this is its folder."""
    masks = child(folder, "semantic_mask") or child(folder, "instance_mask")
    return (
        child(folder, "velodyne")
        or child(folder, "sequences")
        or child(child(folder, "samples"), nuscenes.SENSOR)
        or (masks and child(folder, "points"))
    )


def _is_scan(file: Path) -> bool:
    """A damaged scan counts, so that `read` reports it."""
    if not ends_with(file, *SUFFIXES):
        return False
    if not file.is_file():
        return True
    if ends_with(file, ".txt", ".csv"):
        return text.holds_table(file)
    if ends_with(file, ".bin"):
        is_named = ends_with(file, "_lidarseg.bin") or file.parent.name.lower() in _LABEL_FOLDERS
        return not (is_named or sweeps.holds_integers(file))
    return not (ends_with(file, ".npy") and arrays.holds_labels(file))
